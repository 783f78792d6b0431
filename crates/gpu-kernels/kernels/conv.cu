// A causal depthwise convolution over time, followed by SiLU, as in Mamba: https://arxiv.org/abs/2312.00752
//
// A thread takes one channel through a whole span, so only the blocks of a span's first row have work. A
// sequence's state is its last TAPS - 1 input rows, oldest first.
//
// Defines: X and Y, the types; TAPS; THREADS.
#include "step.cuh"

HOST_STRUCT(CausalConvArgs);

// The grid is rows, and runs of channels.
KERNEL(THREADS) causal_conv(CausalConvArgs args) {
    await_previous_kernel();
    const Row row = args.rows[blockIdx.x];
    const int channels = args.x.width;
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (row.position != row.span_position || channel >= channels) return;

    // The window holds the last TAPS inputs. Its oldest is dropped before each use, so it needn't be stored.
    float* state = args.states + (u64)row.slot * (TAPS - 1) * channels + channel;
    float weights[TAPS], window[TAPS];
#pragma unroll
    for (int i = 0; i < TAPS; i++) {
        weights[i] = args.taps[channel * TAPS + i];
        window[i] = i > 0 && row.position > 0 ? state[(i - 1) * channels] : 0.0f;
    }

#pragma unroll 4
    for (int r = blockIdx.x; r < blockIdx.x + row.span_rows; r++) {
#pragma unroll
        for (int i = 1; i < TAPS; i++) {
            window[i - 1] = window[i];
        }
        window[TAPS - 1] = widen(args.x[r][channel]);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < TAPS; i++) {
            sum = fmaf(weights[i], window[i], sum);
        }
        assign(args.y[r][channel], sum * sigmoid(sum));
    }

#pragma unroll
    for (int i = 1; i < TAPS; i++) {
        state[(i - 1) * channels] = window[i];
    }
}
