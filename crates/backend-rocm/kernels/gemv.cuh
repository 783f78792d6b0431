// Dot products of a few inputs with two rows of a matrix.
//
// Rows r and r + 8 of a tile lie together, in the shares of four lanes, so they are read as a pair. LANES
// neighbouring threads take a pair, four of them to a tile, and each loads its whole share at once. A sum's order
// depends on LANES alone, so it has the same bytes whatever else is in the step or the block.
//
// Defines: those of product.cuh; X, the input's type; WIDE, when the input is aligned and whole tiles wide;
// LANES; ITEMS, the most inputs.
#pragma once
#include "product.cuh"

constexpr int TILE_PAIRS = TILE_ROWS / 2;
// Tiles whose loads are in flight together, as far as registers allow.
constexpr int OVERLAP = ITEMS > 1 || BITS > 16 ? 1 : BITS > 4 ? 2 : 4;

DEVICE int own_pair() { return blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES; }
DEVICE int feature_of(int pair, int half) { return pair / TILE_PAIRS * TILE_ROWS + half * TILE_PAIRS + pair % TILE_PAIRS; }

// By value, or the compiler would index the sums in memory.
DEVICE float of_half(int half, float upper, float lower) { return half ? lower : upper; }

DEVICE Pack<X, 2> load_inputs(const X* input, int col, int cols) {
  if (WIDE) return *(const Pack<X, 2>*)(input + col);
  return {{col < cols ? input[col] : X{}, col + 1 < cols ? input[col + 1] : X{}}};
}

// Every lane of the pair gets the sums of the first `count` inputs with its upper and its lower row.
DEVICE void pair_sums(Matrix w, int matrix, int cols, const X* const (&inputs)[ITEMS], int count, float (&sums)[ITEMS][2]) {
  const int tile_row = matrix * w.tile_rows() + own_pair() / TILE_PAIRS;
  const int share = own_pair() % TILE_PAIRS * 4 + threadIdx.x % 4;
#pragma unroll OVERLAP
  for (int chunk = threadIdx.x % LANES / 4; chunk < w.chunks; chunk += LANES / 4) {
    float values[PAIRS][2];
    decode(w.tile(tile_row, chunk), share, values);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (i > 0 && i >= count) continue;
#pragma unroll
      for (int p = 0; p < PAIRS; p += 2) {
        const Pack<X, 2> x = load_inputs(inputs[i], chunk * TILE_COLS + pair_col(share, p), cols);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          sums[i][half] = fmaf(values[p + half][1], widen(x.at[1]), fmaf(values[p + half][0], widen(x.at[0]), sums[i][half]));
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (i < count) sums[i][0] = lanes_sum<LANES>(sums[i][0]), sums[i][1] = lanes_sum<LANES>(sums[i][1]);
  }
}
