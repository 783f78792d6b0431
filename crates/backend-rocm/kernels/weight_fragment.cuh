// One lane's fragment of a weight tile, with its scales. tile.cuh shows which elements a lane has.
//
// Loading is apart from dequantizing, so that other work can hide the load's latency.
//
// Defines: those of tile.cuh.
#pragma once
#include "bf16x8.cuh"
#include "tile.cuh"

struct WeightFragment {
    Codes codes;
    Scales scales[GROUPS];

    DEVICE void load(const u8* tile, int lane) {
        codes.load(tile, lane);
        if (!QUANTIZED) return;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            scales[group] = *scales_at(tile, lane, group);
    }

    // Element 0 or 1 of a pair, dequantized.
    DEVICE float value(int pair, int element) {
        if (!QUANTIZED) return codes.value(pair, element);
        const Scales& group = scales[pair_col(0, pair) / GROUP];
        const int half = pair_half(pair);
        return fmaf(codes.value(pair, element), scale_of(group, half), bias_of(group, half));
    }

    // Both elements of a pair, dequantized and rounded to bf16.
    DEVICE u32 bf16x2(int pair) {
        if (CODE == DENSE_BF16) return codes.pair(pair);
        return pack_bf16x2(value(pair, 0), value(pair, 1));
    }
};
