// Merges the partials that the splits of an attention kernel leave. A thread takes one element of one head.
//
// Defines: those of splits.cuh; Y, the result's type; THREADS.
#include "splits.cuh"

HOST_STRUCT(MergeSplitsArgs);

// The grid is rows, heads, and runs of elements.
KERNEL(THREADS) merge_splits(MergeSplitsArgs args) {
    const int r = args.listed ? args.listed[blockIdx.x] : blockIdx.x;
    const int head = blockIdx.y, element = blockIdx.z * THREADS + threadIdx.x;
    const int count = args.splits.used(min(args.window, args.rows[r].position + 1));
    const Partial* parts = args.splits.of(blockIdx.x, head, gridDim.y);
    const float sink = args.scoring.sink(head);
    await_previous_kernel();
    if (element >= VALUE_DIM) return;

    constexpr int BATCH = 24;
    const Merged merged = merge<BATCH>(parts, count, element, sink);
    store_and_forward(args.y[r][head * VALUE_DIM + element], merged.mean());
}
