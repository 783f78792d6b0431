// How a row's keys are split among blocks, and where each block leaves its part of the softmax.
//
// Defines: VALUE_DIM.
#ifndef SPLITS_CUH
#define SPLITS_CUH
#include "step.cuh"

// A sum of weighted values, the score that the weights are relative to, and their total.
struct Partial { float sums[VALUE_DIM], top, total; };

struct Splits {
  // Fewer keys than this are not worth a block.
  static constexpr int LEAST_KEYS = 128;

  HOST_FIELDS(Splits);

  // This follows from a row's position alone, and so does the order of its sums.
  DEVICE int used(int keys) const { return min(most, ceil_div(keys, LEAST_KEYS)); }
  DEVICE Partial* of(int listed_row, int head, int heads) const { return partials + ((u64)listed_row * heads + head) * most; }
};

struct Merged { float sum, top, total; };

// Element `i` of the softmax over some parts and a sink, which may be NO_SCORE.
DEVICE Merged merge(const Partial* parts, int count, int i, float sink) {
  float top = sink;
  for (int part = 0; part < count; part++) top = fmaxf(top, parts[part].top);
  float sum = 0, total = expf(sink - top);
  for (int part = 0; part < count; part++) {
    const float weight = expf(parts[part].top - top);
    sum = fmaf(weight, parts[part].sums[i], sum);
    total = fmaf(weight, parts[part].total, total);
  }
  return {sum, top, total};
}
#endif
