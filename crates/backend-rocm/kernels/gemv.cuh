// Dot products of a few inputs with two rows of a matrix.
//
// Rows r and r + 8 of a tile lie together, in the fragments of four lanes (see tile.cuh), so they are read as
// a row pair. PAIR_THREADS neighbouring threads take one row pair. Each quad of them takes a tile at a time,
// and each thread loads its whole fragment at once. With PAIR_THREADS of 16:
//
//                      tile 0        tile 1        tile 2        tile 3        tile 4
//                  +-------------+-------------+-------------+-------------+-------------+- -
//     row r        |   threads   |   threads   |   threads   |   threads   |   threads   |
//     row r + 8    |    0 to 3   |    4 to 7   |   8 to 11   |  12 to 15   |    0 to 3   |
//                  +-------------+-------------+-------------+-------------+-------------+- -
//
// The order of a sum depends on PAIR_THREADS alone, so the sum is bit-identical whatever else is in the step
// or the block.
//
// Defines: those of matmul.cuh, and
//     X             the input's type
//     X_ALIGNED     whether the input is aligned, and is whole tiles wide
//     PAIR_THREADS  the threads that share a row pair
//     MAX_ITEMS     the most inputs that share one reading of the weights
//     MAX_THREADS   the most threads in a block
#pragma once
#include "matmul.cuh"
#include "weight_fragment.cuh"

constexpr int ROW_PAIRS_PER_TILE = TileSquare::SIDE;
// The lanes whose fragments make up one row pair of a tile.
constexpr int QUAD_THREADS = TileSquare::ROW_LANES;
// From one of a thread's tiles to its next.
constexpr int TILE_STRIDE = PAIR_THREADS / QUAD_THREADS;

// The tiles whose loads are in flight together, as far as registers allow.
constexpr bool HAS_SPARE_REGISTERS =
    MAX_THREADS <= 256 && MAX_ITEMS == 1 && X_ALIGNED && sizeof(X) == sizeof(bf16) && BITS <= 16;
constexpr int TILES_THAT_FIT = BITS > 4 ? 2 : 4;
constexpr int TILES_IN_FLIGHT = HAS_SPARE_REGISTERS ? TILES_THAT_FIT : 1;

// The row pair that this thread works on.
DEVICE int row_pair() {
    return blockIdx.x * (blockDim.x / PAIR_THREADS) + threadIdx.x / PAIR_THREADS;
}

// The matrix row that is the upper (0) or the lower (1) half of a row pair.
DEVICE int feature_of(int pair, int half) {
    const int tile_row = pair / ROW_PAIRS_PER_TILE;
    return tile_row * TILE_ROWS + half * ROW_PAIRS_PER_TILE + pair % ROW_PAIRS_PER_TILE;
}

// The elements of an input that meet one lane's fragment of a tile. The fragment's pairs 2i and 2i + 1 are in
// the same two columns, so they share `columns[i]`.
struct InputFragment {
    typedef Pack<X, 2> TwoColumns;
    TwoColumns columns[PAIRS / 2];

    DEVICE void load(const X* input, int chunk, int cols) {
#pragma unroll
        for (int i = 0; i < PAIRS / 2; i++) {
            const int col = chunk * TILE_COLS + pair_col(threadIdx.x, 2 * i);
            if (X_ALIGNED) {
                columns[i] = *(const TwoColumns*)(input + col);
            } else {
                columns[i] = {{col < cols ? input[col] : X{}, col + 1 < cols ? input[col + 1] : X{}}};
            }
        }
    }

    DEVICE float value(int pair, int element) const {
        return widen(columns[pair / 2].at[element]);
    }
};

// The dot products of some inputs with this thread's row pair. Zero it, set the inputs, and call `compute`.
struct RowPairDots {
    const X* inputs[MAX_ITEMS];
    // For each input, with the upper row and with the lower row.
    float sums[MAX_ITEMS][2];

    // Every thread of the row pair gets the whole sums of the first `count` inputs.
    DEVICE void compute(TiledMatrix w, int matrix, int cols, int count) {
        const int tile_row = matrix * w.tile_rows() + row_pair() / ROW_PAIRS_PER_TILE;
        int chunk = threadIdx.x % PAIR_THREADS / QUAD_THREADS;
        if (TILES_IN_FLIGHT > 1) {
#pragma unroll 1
            for (; chunk + (TILES_IN_FLIGHT - 1) * TILE_STRIDE < w.chunks;
                 chunk += TILES_IN_FLIGHT * TILE_STRIDE) {
                accumulate<TILES_IN_FLIGHT>(w, tile_row, chunk, cols, count);
            }
        }
#pragma unroll 1
        for (; chunk < w.chunks; chunk += TILE_STRIDE)
            accumulate<1>(w, tile_row, chunk, cols, count);
#pragma unroll
        for (int i = 0; i < MAX_ITEMS; i++) {
            if (i < count) {
                sums[i][0] = warp_reduce_sum<PAIR_THREADS>(sums[i][0]);
                sums[i][1] = warp_reduce_sum<PAIR_THREADS>(sums[i][1]);
            }
        }
    }

    DEVICE float sum(int input, int half) const {
        // Both are read first, or the compiler would keep the sums in memory to index them.
        const float upper = sums[input][0];
        const float lower = sums[input][1];
        return half ? lower : upper;
    }

private:
    // Adds TILES of this thread's tiles, from `chunk` on.
    template <int TILES>
    DEVICE void accumulate(TiledMatrix w, int tile_row, int chunk, int cols, int count) {
        const int tile_lane = row_pair() % ROW_PAIRS_PER_TILE * QUAD_THREADS + threadIdx.x % QUAD_THREADS;
        WeightFragment weights[TILES];
#pragma unroll
        for (int t = 0; t < TILES; t++)
            weights[t].load(w.tile(tile_row, chunk + t * TILE_STRIDE), tile_lane);
#pragma unroll
        for (int i = 0; i < MAX_ITEMS; i++) {
            // There is always a first input, and saying so spares a branch.
            if (i > 0 && i >= count) continue;
            InputFragment x[TILES];
#pragma unroll
            for (int t = 0; t < TILES; t++)
                x[t].load(inputs[i], chunk + t * TILE_STRIDE, cols);
            sched_barrier();
#pragma unroll
            for (int t = 0; t < TILES; t++) {
#pragma unroll
                for (int pair = 0; pair < PAIRS; pair++) {
                    float& sum = sums[i][pair_half(pair)];
                    sum = fmaf(weights[t].value(pair, 0), x[t].value(pair, 0), sum);
                    sum = fmaf(weights[t].value(pair, 1), x[t].value(pair, 1), sum);
                }
            }
        }
    }
};
