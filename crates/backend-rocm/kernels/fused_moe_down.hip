// The second half of an expert block in decoding: each expert's down projection, and their sum weighted by
// the router. The grid's y is the row.
//
// Defines: those of gemv.cuh, with MAX_ITEMS of 1.
#include "gemv.cuh"

HOST_STRUCT(FusedMoeDownArgs);

KERNEL(MAX_THREADS) fused_moe_down(FusedMoeDownArgs args) {
    if (row_pair() >= args.w.tile_rows() * ROW_PAIRS_PER_TILE) return;
    const Slots& slots = args.slots;
    const int row = blockIdx.y;
    // Every thread of a row pair gets both sums. The first two threads store one each.
    const int half = threadIdx.x % 2;
    const int feature = feature_of(row_pair(), half);
    const int features = args.y.width;

    float total = 0;
    for (int slot = 0; slot < SLOTS; slot++) {
        const int item = row * SLOTS + slot;
        const int expert = slots.matrix(item);
        RowPairDots dots = {};
        dots.inputs[0] = slots.input(args.x, item);
        dots.compute(args.w, expert, args.cols, 1);
        float result = dots.sum(0, half);
        if (BIAS && feature < features) result += args.bias[expert * features + feature];
        // An expert's result is never stored, but it is rounded as if it were, as on the unfused path.
        total = fmaf(args.routing_weights[row][slot], rounded<Y>(result), total);
    }
    if (threadIdx.x % PAIR_THREADS < 2 && feature < features) args.y[row][feature] = total;
}
