// A matmul for a few items at a time. It needs no LDS and no barrier.
//
// Defines: those of gemv.cuh and work.cuh, and NAME, which tells its uses apart in a profile.
#include "gemv.cuh"
#include "work.cuh"

HOST_STRUCT(GemvArgs);

// The first 16 threads of a row pair each take one sum through the epilogue, which expects a gate to be eight
// lanes from the value that it multiplies:
//
//     thread    0  1  2  3  4  5  6  7    8  9 10 11 12 13 14 15
//     input     0  1  2  3  4  5  6  7    0  1  2  3  4  5  6  7
//     row       -------- upper -------    -------- lower -------
constexpr int THREADS_PER_HALF = 8;
static_assert(MAX_ITEMS <= THREADS_PER_HALF && 2 * THREADS_PER_HALF <= PAIR_THREADS);

KERNEL(MAX_THREADS) NAME(GemvArgs args) {
    if (row_pair() >= args.w.tile_rows() * ROW_PAIRS_PER_TILE) return;
    const Slots& slots = args.slots;
    const Work& work = args.work;

    const int end = work.count();
    for (int first = blockIdx.y * MAX_ITEMS; first < end; first += gridDim.y * MAX_ITEMS) {
        const int count = min(MAX_ITEMS, end - first);
        const int matrix = work.matrix(slots, first);
        // An input past the end repeats the last item, and is never stored.
        const auto item_of = [&](int input) { return work.item(first + min(input, count - 1)); };

        RowPairDots dots = {};
#pragma unroll
        for (int i = 0; i < MAX_ITEMS; i++)
            dots.inputs[i] = slots.input(args.x, item_of(i));
        dots.compute(args.w, matrix, args.cols, count);

        const int own_input = threadIdx.x % THREADS_PER_HALF;
        const int half = threadIdx.x / THREADS_PER_HALF % 2;
        const int item = item_of(own_input);
        // The sums are in registers, so they are selected from rather than indexed.
        float sum[1] = {};
#pragma unroll
        for (int i = 0; i < MAX_ITEMS; i++)
            sum[0] = i != own_input ? sum[0] : dots.sum(i, half);

        const bool exists = own_input < count && threadIdx.x % PAIR_THREADS < 2 * THREADS_PER_HALF;
        const int feature = feature_of(row_pair(), half);
        OutputFragment<1> output;
        output.load(args.epilogue, {slots.row(item), slots.slot(item), matrix, feature, exists});
        output.store(args.epilogue, sum, 1.0f);
    }
}
