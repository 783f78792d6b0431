// One lane's fragment of a weight tile, as the matrix cores take it. tile.cuh shows which elements a lane
// has.
//
// Defines: those of weights.cuh.
#pragma once
#include "bf16x8.cuh"
#include "weights.cuh"

struct WeightFragment : LaneWeights {
    // Both elements of a pair, dequantized and rounded to bf16.
    DEVICE u32 bf16x2(int pair) {
        if (CODE == DENSE_BF16) return codes.pair(pair);
        return pack_bf16x2(value(pair, 0), value(pair, 1));
    }
};
