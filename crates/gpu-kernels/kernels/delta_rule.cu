// The gated delta rule of Gated Delta Networks: https://arxiv.org/abs/2412.06464
//
// A head's state S has a column of KEY_DIM elements for each element of a value. For each token:
//
//     delta = beta * (v - decay * k . S)
//     S     = decay * S + k * delta
//     y     = q . S
//
// The columns are independent, so a warp keeps COLUMNS of them in registers through a whole span, with every
// 32nd element of each in one lane. Only the blocks of a span's first row have work.
//
// Defines: Q, K, V, A, B and Y, the types; KEY_DIM and VALUE_DIM; WARPS and COLUMNS.
#include "step.cuh"

HOST_STRUCT(DeltaRuleArgs);

constexpr int THREADS = WARPS * WARP_SIZE;
// The elements of a key, or of a column, that one lane holds.
constexpr int EACH = ceil_div(KEY_DIM, WARP_SIZE);

// Where this lane's element `i` lies in a key or a column.
DEVICE int element(int i) {
    return i * WARP_SIZE + lane_id();
}

DEVICE float dot(const float (&a)[EACH], const float (&b)[EACH]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        sum = fmaf(a[i], b[i], sum);
    }
    return warp_reduce_sum(sum);
}

// Loads a head, and scales it so that its L2 norm is `length`.
template <class T>
DEVICE void load_with_length(const T* head, float length, float (&to)[EACH]) {
    constexpr float EPSILON = 1e-6f;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        to[i] = element(i) < KEY_DIM ? widen(head[element(i)]) : 0.0f;
    }
    const float factor = length / sqrtf(dot(to, to) + EPSILON);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        to[i] *= factor;
    }
}

// The grid is rows, value heads, and runs of columns.
KERNEL(THREADS) delta_rule(DeltaRuleArgs args) {
    await_previous_kernel();
    const Row row = args.rows[blockIdx.x];
    const int head = blockIdx.y;
    const int key_head = head / (gridDim.y / (args.k.width / KEY_DIM));
    const int first_column = (blockIdx.z * WARPS + warp_id()) * COLUMNS;
    if (row.position != row.span_position) return;

    const u64 stored_column = (u64)row.slot * args.v.width + head * VALUE_DIM + first_column;
    float* stored = args.states + stored_column * KEY_DIM + lane_id();
    const auto exists = [&](int c, int i) { return first_column + c < VALUE_DIM && element(i) < KEY_DIM; };
    float state[COLUMNS][EACH];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            state[c][i] = row.position > 0 && exists(c, i) ? stored[c * KEY_DIM + i * WARP_SIZE] : 0.0f;
        }
    }

    const float rate = expf(args.a_log[head]);
    const float dt_bias = args.dt_bias[head];
    for (int r = blockIdx.x; r < blockIdx.x + row.span_rows; r++) {
        float query[EACH], key[EACH], values[COLUMNS];
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            values[c] = widen(args.v[r][head * VALUE_DIM + min(first_column + c, VALUE_DIM - 1)]);
        }
        const float decay = expf(-rate * softplus(widen(args.a[r][head]) + dt_bias));
        const float beta = sigmoid(widen(args.b[r][head]));
        load_with_length(args.q[r] + key_head * KEY_DIM, 1.0f / sqrtf(KEY_DIM), query);
        load_with_length(args.k[r] + key_head * KEY_DIM, 1.0f, key);
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            const float delta = beta * (values[c] - decay * dot(key, state[c]));
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                state[c][i] = fmaf(key[i], delta, decay * state[c][i]);
            }
            const float result = dot(query, state[c]);
            if (lane_id() == 0 && exists(c, 0)) {
                assign(args.y[r][head * VALUE_DIM + first_column + c], result);
            }
        }
    }

#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (exists(c, i)) stored[c * KEY_DIM + i * WARP_SIZE] = state[c][i];
        }
    }
}
