// RMS norm, alone or after the ops that join a branch to the residual stream. A block takes one run of `len`
// elements and keeps it in registers.
//
// Every stage rounds as its own kernel would, and all variants share this text, so fusing changes no byte.
//
// Defines: X, the branch's type; R, the residual's; Y, the type of activations; EACH, the elements a thread
// holds; and the stages EXPERTS (how many to sum, if any), NORM_BRANCH, ADD and NORM, which run in that order.
#include "common.cuh"

DEVICE int element(int i) { return i * blockDim.x + threadIdx.x; }

struct Gains {
  float at[EACH];
  DEVICE void load(Norm norm, int len) {
#pragma unroll
    for (int i = 0; i < EACH; i++) at[i] = norm.gain[min(element(i), len - 1)];
  }
};

DEVICE void normalise(float (&values)[EACH], const Gains& gains, int len, float eps) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) squares = fmaf(values[i], values[i], squares);
  const float factor = inverse_rms(block_reduce_sum(squares), len, eps);
#pragma unroll
  for (int i = 0; i < EACH; i++) values[i] = rounded<Y>(values[i] * factor * gains.at[i]);
}

KERNEL(256) rms_norm(Rows<X> x, Rows<float> shares, Norm branch_norm, Rows<R> residual, float factor,
                      Rows<float> sum, Norm norm, Rows<Y> y, int len) {
  Gains branch_gains, gains;
  if (NORM_BRANCH) branch_gains.load(branch_norm, len);
  if (NORM) gains.load(norm, len);
  await_previous_kernel();

  // Threads past the end read the last element, so that no load is behind a branch and all of them overlap.
  const int row = blockIdx.x, first = blockIdx.y * len;
  const auto within = [&](int i) { return min(element(i), len - 1); };
  float values[EACH] = {}, before[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    if (ADD) before[i] = widen(residual[row][within(i)]);
    if (!EXPERTS) values[i] = widen(x[row][first + within(i)]);
  }
#pragma unroll 8
  for (int slot = 0; slot < EXPERTS; slot++) {
    const float share = shares[row][slot];
#pragma unroll
    for (int i = 0; i < EACH; i++) values[i] = fmaf(share, widen(x[row][slot * len + within(i)]), values[i]);
  }
#pragma unroll
  for (int i = 0; i < EACH; i++) values[i] = element(i) < len ? values[i] : 0.0f;
  if (NORM_BRANCH) normalise(values, branch_gains, len, branch_norm.eps);
#pragma unroll
  for (int i = 0; ADD && i < EACH; i++) {
    if (element(i) < len) sum[row][element(i)] = values[i] = fmaf(factor, values[i], before[i]);
  }
  if (!NORM) return;
  normalise(values, gains, len, norm.eps);
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    if (element(i) < len) assign(y[row][first + element(i)], values[i]);
  }
}
