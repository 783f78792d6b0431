// Mamba-2's selective scan, one token after another.
//
// The rows of a head's state are independent, so a warp keeps WARP_CHANNELS of them in registers through a
// whole span, with every 32nd element of each in one lane.
//
// Defines: those of scan.cuh; WARPS and WARP_CHANNELS.
#include "scan.cuh"

HOST_STRUCT(SequentialScanArgs);

constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int HEAD_WARPS = ceil_div(HEAD_DIM, WARP_CHANNELS);
// The elements of `b`, of `c` or of a row of the state that one lane holds.
constexpr int EACH = ceil_div(STATE_DIM, WARP_SIZE);

// Where this lane's element `i` lies in one of those.
DEVICE int element(int i) {
    return i * WARP_SIZE + lane_id();
}

// What one token brings to one warp.
struct Token {
    float dt, b[EACH], c[EACH], x[WARP_CHANNELS], z[WARP_CHANNELS];

    DEVICE Token(const ScanArgs& args, int row, int head_index, const ScanHead& head, int first_channel) {
        dt = widen(args.dt[row][head_index]);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            b[i] = element(i) < STATE_DIM ? widen(args.b[row][head.group_start + element(i)]) : 0.0f;
            c[i] = element(i) < STATE_DIM ? widen(args.c[row][head.group_start + element(i)]) : 0.0f;
        }
#pragma unroll
        for (int k = 0; k < WARP_CHANNELS; k++) {
            const int channel = head.first_channel + min(first_channel + k, HEAD_DIM - 1);
            x[k] = widen(args.x[row][channel]);
            z[k] = widen(args.z[row][channel]);
        }
    }
};

// The grid is spans, and runs of channels.
KERNEL(THREADS) selective_scan(SequentialScanArgs launch) {
    const ScanArgs& args = launch.scan;
    const int first_row = launch.spans.first_row(blockIdx.x);
    const Row row = args.rows[first_row];
    const int warp = blockIdx.y * WARPS + warp_id();
    const int head_index = warp / HEAD_WARPS, first_channel = warp % HEAD_WARPS * WARP_CHANNELS;
    if (row.position != row.span_position || head_index >= args.dt.width) return await_previous_kernel();

    const ScanHead head(args, head_index, row.slot);
    float* stored = head.state + first_channel * STATE_DIM;
    const auto exists = [&](int k, int i) { return first_channel + k < HEAD_DIM && element(i) < STATE_DIM; };
    float state[WARP_CHANNELS][EACH];
#pragma unroll
    for (int k = 0; k < WARP_CHANNELS; k++) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            state[k][i] = row.position > 0 && exists(k, i) ? stored[k * STATE_DIM + element(i)] : 0.0f;
        }
    }
    await_previous_kernel();

    const int last_row = first_row + row.span_rows - 1;
    Token next(args, first_row, head_index, head, first_channel);
    for (int r = first_row; r <= last_row; r++) {
        // Each token is loaded while the one before it is used.
        const Token token = next;
        if (r < last_row) next = Token(args, r + 1, head_index, head, first_channel);
        const float time_step = head.time_step(token.dt);
        const float decay = expf(head.log_decay_rate * time_step);
#pragma unroll
        for (int k = 0; k < WARP_CHANNELS; k++) {
            float recalled = 0;
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                state[k][i] = fmaf(token.b[i], time_step * token.x[k], decay * state[k][i]);
                recalled = fmaf(token.c[i], state[k][i], recalled);
            }
            const float result =
                silu_gated(head.with_skip(warp_reduce_sum(recalled), token.x[k]), token.z[k]);
            if (lane_id() == 0 && exists(k, 0))
                assign(args.y[r][head.first_channel + first_channel + k], result);
        }
    }

#pragma unroll
    for (int k = 0; k < WARP_CHANNELS; k++) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (exists(k, i)) stored[k * STATE_DIM + element(i)] = state[k][i];
        }
    }
}
