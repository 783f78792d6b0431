// Merges the partials that the splits of attention.cu leave.
//
// Defines: those of splits.cuh; Y, the result's type; THREADS.
#include "splits.cuh"

HOST_STRUCT(MergeSplitsArgs);

// The grid is rows and heads.
KERNEL(THREADS) merge_splits(MergeSplitsArgs args) {
    await_previous_kernel();
    const int r = args.listed ? args.listed[blockIdx.x] : blockIdx.x;
    const int head = blockIdx.y;
    const int keys = min(args.window, args.rows[r].position + 1);
    const int splits = args.splits.used(keys);
    for (int i = threadIdx.x; i < VALUE_DIM; i += blockDim.x) {
        const Partial* parts = args.splits.of(blockIdx.x, head, gridDim.y);
        const Merged merged = merge(parts, splits, i, args.scoring.sink(head));
        assign(args.y[r][head * VALUE_DIM + i], merged.mean());
    }
}
