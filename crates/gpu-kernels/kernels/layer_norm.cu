// Layer normalization: https://arxiv.org/abs/1607.06450. A block takes a row.
//
// Defines: X and Y, the types; THREADS.
#include "common.cuh"

HOST_STRUCT(LayerNormArgs);

KERNEL(THREADS) layer_norm(LayerNormArgs args) {
    await_previous_kernel();
    const X* x = args.x[blockIdx.x];
    const int width = args.x.width;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) {
        sum += widen(x[i]);
    }
    const float mean = block_reduce_sum(sum) / width;
    for (int i = threadIdx.x; i < width; i += THREADS) {
        squares = fmaf(widen(x[i]) - mean, widen(x[i]) - mean, squares);
    }
    const float factor = inverse_rms(block_reduce_sum(squares), width, args.eps);
    for (int i = threadIdx.x; i < width; i += THREADS) {
        assign(args.y[blockIdx.x][i], fmaf((widen(x[i]) - mean) * factor, args.gain[i], args.bias[i]));
    }
}
