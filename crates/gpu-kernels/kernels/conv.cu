// A causal depthwise convolution over time, as in Mamba: https://arxiv.org/abs/2312.00752
//
// A span is cut into segments, and a thread takes one channel through one of them. So only the blocks of a
// segment's first row have work. A sequence's state is its last TAPS - 1 input rows, oldest first.
//
// Defines: X and Y, the types; TAPS; SILU, if the result goes through that; THREADS.
#include "step.cuh"

HOST_STRUCT(CausalConvArgs);

constexpr int HISTORY = TAPS - 1;
// Only a span's first segment reaches back into the state, so that one can also replace it.
constexpr int SEGMENT_ROWS = 16 * ceil_div(HISTORY, 16);

// The grid is rows, and runs of channels.
KERNEL(THREADS) causal_conv(CausalConvArgs args) {
    await_previous_kernel();
    const Row row = args.rows[blockIdx.x];
    const int channels = args.x.width;
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    // Times count from the start of the span.
    const int first = row.position - row.span_position;
    if (first % SEGMENT_ROWS != 0 || channel >= channels) return;

    const int span_row = blockIdx.x - first;
    float* state = args.states + (u64)row.slot * HISTORY * channels + channel;
    const auto input_at = [&](int time) {
        if (time >= 0) return widen(args.x[span_row + time][channel]);
        return row.span_position > 0 ? state[(HISTORY + time) * channels] : 0.0f;
    };

    // All the loads come before any store, so that they overlap.
    const int count = min(SEGMENT_ROWS, row.span_rows - first);
    const float bias = args.bias ? args.bias[channel] : 0.0f;
    float weights[TAPS], inputs[HISTORY + SEGMENT_ROWS], next_state[HISTORY];
#pragma unroll
    for (int i = 0; i < TAPS; i++) {
        weights[i] = args.taps[channel * TAPS + i];
    }
#pragma unroll
    for (int i = 0; i < HISTORY; i++) {
        inputs[i] = input_at(first + i - HISTORY);
        if (first == 0) next_state[i] = input_at(row.span_rows + i - HISTORY);
    }
#pragma unroll
    for (int r = 0; r < SEGMENT_ROWS; r++) {
        inputs[HISTORY + r] = r < count ? widen(args.x[blockIdx.x + r][channel]) : 0.0f;
    }

    // Leaving this loop early would make AMD's compiler keep `inputs` in scratch memory.
#pragma unroll
    for (int r = 0; r < SEGMENT_ROWS; r++) {
        float sum = bias;
#pragma unroll
        for (int i = 0; i < TAPS; i++) {
            sum = fmaf(weights[i], inputs[r + i], sum);
        }
        if (r < count) assign(args.y[blockIdx.x + r][channel], SILU ? sum * sigmoid(sum) : sum);
    }
#pragma unroll
    for (int i = 0; i < HISTORY; i++) {
        if (first == 0) state[i * channels] = next_state[i];
    }
}
