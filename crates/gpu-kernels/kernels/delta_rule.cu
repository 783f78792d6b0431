// The gated delta rule, one token after another.
//
// The rows of a head's state are independent, so a warp keeps WARP_CHANNELS of them in registers through a
// whole span, with every 32nd element of each in one lane.
//
// Defines: those of delta_rule.cuh; WARPS and WARP_CHANNELS.
#include "delta_rule.cuh"

HOST_STRUCT(SequentialDeltaRuleArgs);

constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int HEAD_WARPS = ceil_div(VALUE_DIM, WARP_CHANNELS);
// The elements of a query, of a key or of a row of the state that one lane holds.
constexpr int EACH = ceil_div(KEY_DIM, WARP_SIZE);

// Where this lane's element `i` lies in one of those.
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

// What one token brings to one warp.
struct Token {
    float a, b, q[EACH], k[EACH], v[WARP_CHANNELS];

    DEVICE Token(const DeltaRuleArgs& args, int row, int head_index, const DeltaHead& head,
                 int first_channel) {
        a = widen(args.a[row][head_index]);
        b = widen(args.b[row][head_index]);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            q[i] = element(i) < KEY_DIM ? widen(args.q[row][head.key_start + element(i)]) : 0.0f;
            k[i] = element(i) < KEY_DIM ? widen(args.k[row][head.key_start + element(i)]) : 0.0f;
        }
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
            v[c] = widen(args.v[row][head.first_channel + min(first_channel + c, VALUE_DIM - 1)]);
        }
    }
};

// The grid is spans, and runs of channels.
KERNEL(THREADS) delta_rule(SequentialDeltaRuleArgs launch) {
    const DeltaRuleArgs& args = launch.rule;
    const int first_row = launch.spans.first_row(blockIdx.x);
    const Row row = args.rows[first_row];
    const int warp = blockIdx.y * WARPS + warp_id();
    const int head_index = warp / HEAD_WARPS, first_channel = warp % HEAD_WARPS * WARP_CHANNELS;
    if (row.position != row.span_position || head_index >= args.a.width) return await_previous_kernel();

    const DeltaHead head(args, head_index, row.slot);
    float* stored = head.state + first_channel * KEY_DIM;
    const auto exists = [&](int c, int i) { return first_channel + c < VALUE_DIM && element(i) < KEY_DIM; };
    float state[WARP_CHANNELS][EACH];
#pragma unroll
    for (int c = 0; c < WARP_CHANNELS; c++) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            state[c][i] = row.position > 0 && exists(c, i) ? stored[c * KEY_DIM + element(i)] : 0.0f;
        }
    }
    await_previous_kernel();

    const int last_row = first_row + row.span_rows - 1;
    Token next(args, first_row, head_index, head, first_channel);
    for (int r = first_row; r <= last_row; r++) {
        // Each token is loaded while the one before it is used.
        const Token token = next;
        if (r < last_row) next = Token(args, r + 1, head_index, head, first_channel);
        const float decay = expf(head.log_decay(token.a)), beta = sigmoid(token.b);
        const float k_factor = key_factor(dot(token.k, token.k));
        const float q_factor = query_factor(dot(token.q, token.q));
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
            const float delta = beta * (token.v[c] - decay * k_factor * dot(token.k, state[c]));
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                state[c][i] = fmaf(token.k[i], k_factor * delta, decay * state[c][i]);
            }
            const float result = q_factor * dot(token.q, state[c]);
            if (lane_id() == 0 && exists(c, 0))
                assign(args.y[r][head.first_channel + first_channel + c], result);
        }
    }

#pragma unroll
    for (int c = 0; c < WARP_CHANNELS; c++) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (exists(c, i)) stored[c * KEY_DIM + element(i)] = state[c][i];
        }
    }
}
