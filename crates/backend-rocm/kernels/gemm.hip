// A matrix product on the matrix cores. A block takes TILES rows of tiles and TOKENS items. Each warp decodes one
// tile into shared memory, and each wave multiplies two of them, while the next column of tiles is being loaded.
//
// Defines: those of work.cuh; X and WIDE, as in gemv.cuh; TILES; TOKENS; NAME, which tells its uses apart in a profile.
#include "matrix.cuh"
#include "share.cuh"
#include "work.cuh"

constexpr int THREADS = TILES * WARP_SIZE, WAVES = THREADS / WAVE, PITCH = TILE_COLS + PIECE;
constexpr int WAVE_TILES = 2, WAVE_FEATURES = WAVE_TILES * SIDE, WAVES_ACROSS = TILES / WAVE_TILES;
// Runs of 16 items that a wave takes, and pieces of the input that a thread copies.
constexpr int RUNS = TOKENS / SIDE / (WAVES / WAVES_ACROSS);
constexpr int ROW_PIECES = TILE_COLS / PIECE, ROWS_A_PASS = THREADS / ROW_PIECES, COPIES = TOKENS / ROWS_A_PASS;

struct alignas(16) Staging {
  union {
    bf16 weights[TILES * TILE_ROWS][PITCH];
    float results[WAVES][SIDE][WAVE_FEATURES + 4];
  };
  bf16 inputs[TOKENS][PITCH];
};

DEVICE Piece load_piece(const X* input, int col, int cols) {
  if (WIDE && sizeof(X) == sizeof(bf16)) return *(const Piece*)(input + col);
  const auto at = [&](int c) { return c < cols ? widen(input[c]) : 0.0f; };
  Piece piece;
#pragma unroll
  for (int i = 0; i < PIECE / 2; i++) piece.at[i] = bf16_pair(at(col + 2 * i), at(col + 2 * i + 1));
  return piece;
}

DEVICE int first_feature() { return wave_id() % WAVES_ACROSS * WAVE_FEATURES; }
DEVICE int first_token() { return wave_id() / WAVES_ACROSS * RUNS * SIDE; }

DEVICE void multiply_staged(const Staging& staging, Sums (&sums)[RUNS][WAVE_TILES]) {
#pragma unroll 2
  for (int k = 0; k < TILE_COLS; k += SIDE) {
    Operand weights[WAVE_TILES];
#pragma unroll
    for (int t = 0; t < WAVE_TILES; t++) {
      weights[t] = load_operand(&staging.weights[first_feature() + t * SIDE + own_line()][k]);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const Operand inputs = load_operand(&staging.inputs[first_token() + run * SIDE + own_line()][k]);
#pragma unroll
      for (int t = 0; t < WAVE_TILES; t++) sums[run][t] = multiply(inputs, weights[t], sums[run][t]);
    }
  }
}

// `w` holds the matrix's rows from `skipped` on.
KERNEL(THREADS) NAME(TiledMatrix w, int skipped, Rows<X> x, int cols, Slots slots, Work work, Epilogue epilogue) {
  __shared__ Staging staging;
  const int end = work.count(), copied_row = threadIdx.x / ROW_PIECES, copied_col = threadIdx.x % ROW_PIECES * PIECE;
  for (int first = blockIdx.y * TOKENS; first < end; first += gridDim.y * TOKENS) {
    // What lies past an edge repeats the last row or item, and is never stored.
    const auto item_at = [&](int token) { return work.item(slots, min(first + token, end - 1)); };
    const int matrix = work.matrix(slots, first);
    const int tile_row = matrix * w.tile_rows() + min(int(blockIdx.x) * TILES + warp_id(), w.tile_rows() - 1);
    const X* inputs[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++) inputs[i] = slots.input(x, item_at(i * ROWS_A_PASS + copied_row));

    Share share;
    Piece pieces[COPIES];
    const auto load = [&](int chunk) {
      share.load(w.tile(tile_row, chunk), lane_id());
#pragma unroll
      for (int i = 0; i < COPIES; i++) pieces[i] = load_piece(inputs[i], chunk * TILE_COLS + copied_col, cols);
    };
    Sums sums[RUNS][WAVE_TILES] = {};
    load(0);
    for (int chunk = 0; chunk < w.chunks; chunk++) {
      __syncthreads();
#pragma unroll
      for (int p = 0; p < PAIRS; p++) {
        *(u32*)&staging.weights[warp_id() * TILE_ROWS + pair_row(lane_id(), p)][pair_col(lane_id(), p)] = share.pair(p);
      }
#pragma unroll
      for (int i = 0; i < COPIES; i++) *(Piece*)&staging.inputs[i * ROWS_A_PASS + copied_row][copied_col] = pieces[i];
      __syncthreads();
      if (chunk + 1 < w.chunks) load(chunk + 1);
      multiply_staged(staging, sums);
    }

    // The sums go through shared memory, so that a lane finishes and stores four neighbours.
    auto& results = staging.results[wave_id()];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < WAVE_TILES * SUMS; i++) {
        results[sum_row(i % SUMS)][i / SUMS * SIDE + own_line()] = sums[run][i / SUMS][i % SUMS];
      }
      __syncthreads();
#pragma unroll 1
      for (int at = 4 * wave_lane(); at < SIDE * WAVE_FEATURES; at += 4 * WAVE) {
        const int token = first_token() + run * SIDE + at / WAVE_FEATURES, item = item_at(token);
        const int feature = blockIdx.x * TILES * TILE_ROWS + first_feature() + at % WAVE_FEATURES;
        Pack<float, 4> four = *(const Pack<float, 4>*)&results[at / WAVE_FEATURES][at % WAVE_FEATURES];
        const bool exists = first + token < end && feature < w.rows;
        OutputFragment<4> output;
        output.load(epilogue, {slots.row(item), slots.slot(item), matrix, skipped + feature, exists});
        output.store(epilogue, four.at, 1.0f);
      }
    }
  }
}
