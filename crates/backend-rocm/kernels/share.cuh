// One lane's share of a tile. Loading is apart from decoding, so other work can come between.
//
// Defines: those of tile.cuh.
#pragma once
#include "piece.cuh"
#include "tile.cuh"

struct Share {
  Codes codes;
  Scales scales[GROUPS];

  DEVICE void load(const u8* tile, int lane) {
    codes.load(tile, lane);
#pragma unroll
    for (int group = 0; QUANTIZED && group < GROUPS; group++) scales[group] = *scales_at(tile, lane, group);
  }

  // As bf16.
  DEVICE u32 pair(int p) { return CODE == DENSE_BF16 ? codes.pair(p) : bf16_pair(value(p, 0), value(p, 1)); }

  DEVICE float value(int p, int second) {
    if (!QUANTIZED) return codes.value(p, second);
    const Scales& own = scales[pair_col(0, p) / GROUP];
    return fmaf(codes.value(p, second), scale_of(own, pair_half(p)), bias_of(own, pair_half(p)));
  }
};
