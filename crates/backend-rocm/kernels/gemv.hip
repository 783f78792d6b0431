// A matrix product for a few items at a time. It needs no shared memory and no barrier.
//
// Defines: those of gemv.cuh and work.cuh; NAME, which tells its uses apart in a profile.
#include "gemv.cuh"
#include "work.cuh"

KERNEL(MOST_THREADS) NAME(TiledMatrix w, Rows<X> x, int cols, Slots slots, Work work, Epilogue epilogue) {
  if (own_pair() >= w.tile_rows() * TILE_PAIRS) return;
  const int end = work.count();
  for (int first = blockIdx.y * ITEMS; first < end; first += gridDim.y * ITEMS) {
    const int count = min(ITEMS, end - first), matrix = work.matrix(slots, first);
    PairSums pair = {};
#pragma unroll
    for (int i = 0; i < ITEMS; i++) pair.inputs[i] = slots.input(x, work.item(slots, first + min(i, count - 1)));
    pair.find(w, matrix, cols, count);

    // The first 16 lanes each finish one sum, with a gate eight lanes from what it multiplies.
    const int own = threadIdx.x % 8, half = threadIdx.x / 8 % 2, item = work.item(slots, first + min(own, count - 1));
    float sum[1] = {};
#pragma unroll
    for (int i = 0; i < ITEMS; i++) sum[0] = i != own ? sum[0] : pair.of(i, half);
    const bool exists = own < count && threadIdx.x % LANES < 16;
    OutputFragment<1> output;
    output.load(epilogue, {slots.row(item), slots.slot(item), matrix, feature_of(own_pair(), half), exists});
    output.store(epilogue, sum, 1.0f);
  }
}
