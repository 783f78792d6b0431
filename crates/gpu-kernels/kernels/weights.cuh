// A lane's share of a tile, with its scales, and its values in f32.
//
// Defines: those of codes.cuh and scales.cuh.
#ifndef WEIGHTS_CUH
#define WEIGHTS_CUH
#include "codes.cuh"
#include "scales.cuh"

// The group of a tile that a pair lies in.
DEVICE constexpr int pair_group(int pair) {
    return pair_col(0, pair) / GROUP;
}

// Loading is apart from dequantizing, so that other work can hide the load's latency.
struct LaneWeights {
    Codes codes;
    TileScales scales;

    DEVICE void load(Tile tile, int lane) {
        codes.load(tile, lane);
        scales.load(tile, lane);
    }

    // Element 0 or 1 of a pair, dequantized.
    DEVICE float value(int pair, int element) {
        if (!QUANTIZED) return codes.value(pair, element);
        const int group = pair_group(pair), half = pair_half(pair);
        return fmaf(codes.value(pair, element), scales.scale(group, half), scales.bias(group, half));
    }
};

DEVICE void decode(Tile tile, int lane, float (&values)[PAIRS][2]) {
    LaneWeights weights;
    weights.load(tile, lane);
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
        values[p][0] = weights.value(p, 0);
        values[p][1] = weights.value(p, 1);
    }
}

#endif
