// The second half of an expert block in decoding: each expert's down projection, weighted by its share. The grid's y
// is the row.
//
// Defines: those of gemv.cuh, with one item.
#include "gemv.cuh"

// It rounds each expert's result as storing it would, and never stores it.
KERNEL(MOST_THREADS) fused_moe_down(TiledMatrix w, Rows<X> x, int cols, Slots slots, Epilogue epilogue,
                                    Rows<float> shares, Rows<float> y) {
  if (own_pair() >= w.tile_rows() * TILE_PAIRS) return;
  const int row = blockIdx.y, half = threadIdx.x % 2, feature = feature_of(own_pair(), half);
  float total = 0;
  for (int slot = 0; slot < slots.count; slot++) {
    const int item = row * slots.count + slot, matrix = slots.matrix(item);
    PairSums pair = {{slots.input(x, item)}};
    pair.find(w, matrix, cols, 1);
    float result = pair.of(0, half);
    if (BIAS && feature < y.width) result += epilogue.bias[matrix * y.width + feature];
    total = fmaf(shares[row][slot], rounded<Y>(result), total);
  }
  if (threadIdx.x % LANES < 2 && feature < y.width) y[row][feature] = total;
}
