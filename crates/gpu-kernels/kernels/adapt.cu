// Changes each row of a result as its adapter does.
//
// Defines: those of fill.cuh; OTHER, the type of the second input; REPLACES.
#include "fill.cuh"

HOST_STRUCT(AdaptArgs);

KERNEL(THREADS) adapt(AdaptArgs args) {
    fill(args.y, [&](int row, int col) {
        const u32 adapter = args.adapter_ids[row][0];
        const float base = widen(args.base[row][col]), other = widen(args.other[row][col]);
        if (REPLACES) return adapter == args.replacing_adapter ? other : base;
        return adapter == HOST_NO_ADAPTER ? base : base + other;
    });
}
