// A causal convolution over time. A thread takes one channel through a span, so only the blocks of a span's
// first row have work.
//
// Defines: X and Y, the types; TAPS.
#include "step.cuh"

KERNEL(128) causal_conv(const Row* rows, Rows<X> x, const float* taps, float* states, Rows<Y> y) {
  await_previous_kernel();
  const Row row = rows[blockIdx.x];
  const int channel = blockIdx.y * blockDim.x + threadIdx.x;
  if (row.position != row.span_position || channel >= x.width) return;

  float* state = states + (u64)row.slot * (TAPS - 1) * x.width + channel;
  float weights[TAPS], latest[TAPS];
#pragma unroll
  for (int i = 0; i < TAPS; i++) {
    weights[i] = taps[channel * TAPS + i];
    latest[i] = i > 0 && row.position > 0 ? state[(i - 1) * x.width] : 0.0f;
  }
#pragma unroll 4
  for (int r = blockIdx.x; r < blockIdx.x + row.span_rows; r++) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < TAPS; i++) {
      latest[i] = i + 1 < TAPS ? latest[(i + 1) % TAPS] : widen(x[r][channel]);
      sum = fmaf(weights[i], latest[i], sum);
    }
    assign(y[r][channel], sum * sigmoid(sum));
  }
#pragma unroll
  for (int i = 1; i < TAPS; i++) state[(i - 1) * x.width] = latest[i];
}
