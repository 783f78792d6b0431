// Merges the partials that the splits of an attention kernel leave. LANES neighbouring lanes take one element
// of one head, and share the splits out, so that each waits for memory only once.
//
// Defines: those of splits.cuh; Y, the result's type; THREADS; LANES; LANE_BATCH, the partials that a lane
// loads at a time.
#include "splits.cuh"

HOST_STRUCT(MergeSplitsArgs);

// The grid is rows, heads, and runs of elements.
KERNEL(THREADS) merge_splits(MergeSplitsArgs args) {
    const int r = args.listed ? args.listed[blockIdx.x] : blockIdx.x;
    const int head = blockIdx.y, element = (blockIdx.z * THREADS + threadIdx.x) / LANES;
    const int splits = args.splits.used(min(args.window, args.rows[r].position + 1));
    const int lane = threadIdx.x % LANES;
    const int first = splits * lane / LANES, end = splits * (lane + 1) / LANES;
    const Partial* parts = args.splits.of(blockIdx.x, head, gridDim.y) + first;
    const float sink = lane == 0 ? args.scoring.sink(head) : NO_SCORE;
    await_previous_kernel();

    // The lanes past the last element come along, since a whole warp must shuffle.
    const Merged own = merge<LANE_BATCH>(parts, end - first, min(element, VALUE_DIM - 1), sink);
    const float correction = expf(own.max_score - warp_reduce_max<LANES>(own.max_score));
    const float sum = warp_reduce_sum<LANES>(own.sum * correction);
    const float total_weight = warp_reduce_sum<LANES>(own.total_weight * correction);
    if (lane == 0 && element < VALUE_DIM) {
        store_and_forward(args.y[r][head * VALUE_DIM + element], sum / total_weight);
    }
}
