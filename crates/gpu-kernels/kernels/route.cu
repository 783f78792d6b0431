// Chooses each row's experts. A block takes a row. Every expert counts those that beat it, which gives its
// rank with no sort, and one distinct rank each whatever the scores are.
//
// Defines: X, the logits' type; EXPERTS; SOFTMAX.
#include "common.cuh"

// How many of `keys` come before the one at `index`.
DEVICE int rank_of(const u32* keys, int count, int index) {
  const u32 key = keys[index];
  int rank = 0;
#pragma unroll 32
  for (int other = 0; other < count; other++) rank += other < index ? keys[other] >= key : keys[other] > key;
  return rank;
}

// No groups is one group, kept.
KERNEL(256) route(Rows<X> logits, const float* bias, int groups, int kept_groups, int normalize, float scale,
                  Rows<u32> ids, Rows<float> shares) {
  DYNAMIC_SHARED(shared);
  float *scores = (float*)shared, *biased = scores + EXPERTS, *chosen = biased + EXPERTS;
  u32 *keys = (u32*)(chosen + EXPERTS), *group_keys = keys + EXPERTS;
  await_previous_kernel();
  const int row = blockIdx.x, group_size = EXPERTS / groups;

  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) chosen[e] = widen(logits[row][e]);
  __syncthreads();
  const float* loaded = chosen;

  // Each warp finds the softmax's terms for itself, which is cheaper than a barrier.
  float top = NO_SCORE, total = 0;
  if (SOFTMAX) {
    for (int e = lane_id(); e < EXPERTS; e += WARP_SIZE) top = fmaxf(top, loaded[e]);
    top = warp_reduce_max(top);
    for (int e = lane_id(); e < EXPERTS; e += WARP_SIZE) total += expf(loaded[e] - top);
    total = warp_reduce_sum(total);
  }
  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
    const float logit = loaded[e];
    scores[e] = SOFTMAX ? expf(logit - top) / total : sigmoid(logit);
    biased[e] = bias ? scores[e] + bias[e] : scores[e];
    keys[e] = ordered(biased[e]);
  }
  __syncthreads();

  if (kept_groups < groups) {
    for (int group = threadIdx.x; group < groups; group += blockDim.x) {
      float best = NO_SCORE, second = NO_SCORE;
      for (int e = group * group_size; e < (group + 1) * group_size; e++) {
        second = fmaxf(second, fminf(best, biased[e]));
        best = fmaxf(best, biased[e]);
      }
      group_keys[group] = ordered(best + second);
    }
    __syncthreads();
    for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
      if (rank_of(group_keys, groups, e / group_size) >= kept_groups) keys[e] = 0;
    }
    __syncthreads();
  }

  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
    const int rank = rank_of(keys, EXPERTS, e);
    if (rank < ids.width) ids[row][rank] = e, chosen[rank] = scores[e];
  }
  __syncthreads();
  for (int rank = threadIdx.x; rank < ids.width; rank += blockDim.x) {
    float sum = 0;
    for (int i = 0; i < ids.width; i++) sum += chosen[i];
    shares[row][rank] = (normalize ? chosen[rank] / (sum + 1e-20f) : chosen[rank]) * scale;
  }
}
