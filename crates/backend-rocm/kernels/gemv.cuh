// Dot products of a few inputs with two rows of a matrix.
//
// Rows r and r + 8 of a tile lie together, in the shares of four lanes, so they are read as a pair. LANES
// neighbouring threads take a pair, four of them to a tile, and each loads its whole share at once. A sum's order
// depends on LANES alone, so it has the same bytes whatever else is in the step or the block.
//
// Defines: those of matmul.cuh; X, the input's type; WIDE, when the input is aligned and whole tiles wide;
// LANES; ITEMS, the most inputs; MOST_THREADS, in a block.
#pragma once
#include "matmul.cuh"
#include "share.cuh"

constexpr int TILE_PAIRS = TILE_ROWS / 2;
// From one of a thread's tiles to its next.
constexpr int STRIDE = LANES / 4;
// Tiles whose loads are in flight together, as far as registers allow.
constexpr bool HAS_ROOM = MOST_THREADS <= 256 && ITEMS == 1 && WIDE && sizeof(X) == 2 && BITS <= 16;
constexpr int OVERLAP = !HAS_ROOM ? 1 : BITS > 4 ? 2 : 4;

DEVICE int own_pair() { return blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES; }
DEVICE int feature_of(int pair, int half) {
  return pair / TILE_PAIRS * TILE_ROWS + half * TILE_PAIRS + pair % TILE_PAIRS;
}

// The columns of an input that meet one lane's share of a tile.
struct Inputs {
  Pack<X, 2> at[PAIRS / 2];

  DEVICE void load(const X* input, int chunk, int cols) {
#pragma unroll
    for (int p = 0; p < PAIRS; p += 2) {
      const int col = chunk * TILE_COLS + pair_col(threadIdx.x, p);
      if (WIDE) at[p / 2] = *(const Pack<X, 2>*)(input + col);
      else at[p / 2] = {{col < cols ? input[col] : X{}, col + 1 < cols ? input[col + 1] : X{}}};
    }
  }
};

struct PairSums {
  const X* inputs[ITEMS];
  float sums[ITEMS][2];

  // Adds TILES of this thread's tiles, from `chunk` on.
  template <int TILES> DEVICE void add(TiledMatrix w, int tile_row, int chunk, int cols, int count) {
    const int lane = own_pair() % TILE_PAIRS * 4 + threadIdx.x % 4;
    Share shares[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++) shares[t].load(w.tile(tile_row, chunk + t * STRIDE), lane);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (i > 0 && i >= count) continue;
      Inputs x[TILES];
#pragma unroll
      for (int t = 0; t < TILES; t++) x[t].load(inputs[i], chunk + t * STRIDE, cols);
      start_loads();
#pragma unroll
      for (int at = 0; at < TILES * PAIRS; at++) {
        const int t = at / PAIRS, p = at % PAIRS;
        float& sum = sums[i][pair_half(p)];
        sum = fmaf(shares[t].value(p, 0), widen(x[t].at[p / 2].at[0]), sum);
        sum = fmaf(shares[t].value(p, 1), widen(x[t].at[p / 2].at[1]), sum);
      }
    }
  }

  // Every lane of the pair gets the sums of the first `count` inputs with its upper and its lower row.
  DEVICE void find(TiledMatrix w, int matrix, int cols, int count) {
    const int tile_row = matrix * w.tile_rows() + own_pair() / TILE_PAIRS;
    int chunk = threadIdx.x % LANES / 4;
#pragma unroll 1
    for (; OVERLAP > 1 && chunk + (OVERLAP - 1) * STRIDE < w.chunks; chunk += OVERLAP * STRIDE) {
      add<OVERLAP>(w, tile_row, chunk, cols, count);
    }
#pragma unroll 1
    for (; chunk < w.chunks; chunk += STRIDE) add<1>(w, tile_row, chunk, cols, count);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (i < count) sums[i][0] = warp_reduce_sum<LANES>(sums[i][0]), sums[i][1] = warp_reduce_sum<LANES>(sums[i][1]);
    }
  }

  // Both are read first, or the compiler would keep the sums in memory to index them.
  DEVICE float of(int i, int half) const {
    const float upper = sums[i][0], lower = sums[i][1];
    return half ? lower : upper;
  }
};
