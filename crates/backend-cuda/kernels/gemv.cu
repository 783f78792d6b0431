// The phase of chain.cu that multiplies up to 8 rows by a matrix.
//
// The workers take a stage's tiles in turn and multiply raw codes on the tensor cores, where 8 rows cost what one
// does; scale and bias are applied once a group. A row's sums run in the same order whatever rows are beside it.
//
// Defines: those of matmul.cuh; TILES, the rows of tiles in a pass; DEPTH, the tiles of each that one warp
// takes from a stage.
#include "operand.cuh"
#include "matmul.cuh"

constexpr int MAX_ROWS = 8;
constexpr int STAGE_CHUNKS = WORKER_WARPS * DEPTH;
constexpr int CHUNK_BYTES = TILE_COLS * sizeof(bf16);
// A stage is the weights, and then each row's inputs. The padding puts the rows in different banks.
constexpr int WEIGHT_BYTES = TILES * STAGE_CHUNKS * TILE_BYTES, INPUT_PITCH = STAGE_CHUNKS * CHUNK_BYTES + 16;
constexpr int PASS_ROWS = TILES * TILE_ROWS;

// An affine code is multiplied as it is: as a bf16, it is that many times 2^-133. Inputs are raised by 2^80 to keep
// the products in range, so sums count in units of 2^-53. Four-bit codes of a tile's lower half are masked without
// a shift, which makes that half's unit 16 times smaller.
constexpr u32 PAIR_OF_2_TO_80 = 0x67806780;
DEVICE constexpr int unit_exponent(int half) { return CODE != AFFINE ? 0 : BITS == 4 && half ? -49 : -53; }

DEVICE u32 operand_pair(Codes& codes, int p) {
  if (CODE != AFFINE) return float_pair(codes, p);
  if (BITS != 4) return codes.pair(p);
  return codes.word(p / 4 % BITS) >> (p % 4 / 2 * 8) & 0x000f000f << 4 * pair_half(p);
}

DEVICE void add_scaled(const Scales* stored, const float (&products)[4], const float (&totals)[4], float (&sums)[4]) {
  float scale[2] = {1, 1}, bias[2];
  if (QUANTIZED) {
    const Scales scales = *stored;
#pragma unroll
    for (int half = 0; half < 2; half++) scale[half] = scale_of(scales, half), bias[half] = bias_of(scales, half);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    sums[i] = fmaf(scale[i / 2], products[i], sums[i]);
    if (CODE == AFFINE) sums[i] = fmaf(bias[i / 2], totals[i], sums[i]);
  }
}

// Adds COUNT columns of tiles, WORKER_WARPS apart, times the inputs there. Each product must wait for the last
// of the same tile, so the tiles advance together.
template <int COUNT> DEVICE void multiply(const u8* first_tile, const u8* first_input, int lane, float (&sums)[TILES][4]) {
  constexpr int STEPS = GROUP / 16;
  const auto each_tile = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < COUNT * TILES; i++) {
      visit(i / TILES, i % TILES, first_tile + (i % TILES * STAGE_CHUNKS + i / TILES * WORKER_WARPS) * TILE_BYTES);
    }
  };
  u32 x[COUNT][8];
  Codes codes[COUNT][TILES];
#pragma unroll
  for (int i = 0; i < 2 * COUNT; i++) load_matrices(x[i / 2] + i % 2 * 4, first_input + i / 2 * WORKER_WARPS * CHUNK_BYTES + i % 2 * 64);
  each_tile([&](int d, int t, const u8* tile) { codes[d][t].load(tile, lane); });

#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    // The bias multiplies the group's total of inputs, which is taken in each half's unit.
    float products[COUNT][TILES][4] = {}, totals[COUNT][4] = {};
#pragma unroll
    for (int step = group * STEPS; step < (group + 1) * STEPS; step++) {
#pragma unroll
      for (int d = 0; CODE == AFFINE && d < COUNT; d++) {
        const auto unit = [](int half) { return (127 + unit_exponent(half)) * 0x00800080u; };
        const u32 units[4] = {unit(0), unit(1), unit(0), unit(1)};
        mma(totals[d], units, x[d] + 2 * step);
#pragma unroll
        for (int i = 2 * step; i < 2 * step + 2; i++) x[d][i] = pair_fma(x[d][i], PAIR_OF_2_TO_80, 0);
      }
      each_tile([&](int d, int t, const u8*) {
        u32 operand[4];
#pragma unroll
        for (int i = 0; i < 4; i++) operand[i] = operand_pair(codes[d][t], 4 * step + i);
        mma(products[d][t], operand, x[d] + 2 * step);
      });
    }
    each_tile([&](int d, int t, const u8* tile) { add_scaled(scales_at(tile, lane, group), products[d][t], totals[d], sums[t]); });
  }
}

// The work is passes over the whole input, each for TILES rows of tiles of one matrix. Blocks take them in turn.
struct Work {
  TiledMatrix w;
  Rows<bf16> x;
  Slots slots;
  int rows;
  Epilogue epilogue;

  // A stack's matrices each meet one row; a lone matrix meets them all.
  DEVICE int inputs() const { return STACK == ONE_MATRIX ? rows : 1; }
  DEVICE int passes_per_matrix() const { return ceil_div(w.rows, PASS_ROWS); }
  DEVICE int passes() const { return passes_per_matrix() * (STACK == ONE_MATRIX ? 1 : rows * slots.count); }
  DEVICE int first_item(int pass) const { return STACK == ONE_MATRIX ? 0 : pass / passes_per_matrix(); }
  DEVICE int first_tile(int pass) const { return (pass - first_item(pass) * passes_per_matrix()) * TILES; }
};

struct Phase : BasePhase {
  // Which expert to read is itself an input.
  static constexpr bool WEIGHTS_DEPEND = STACK == PER_EXPERT;

  // Calls `fill(first_chunk, chunks)` for each stage of a pass, once that stage is empty.
  template <class Fill> DEVICE static void fill_pass(int chunks, Feed& feed, Fill fill) {
#pragma unroll 1
    for (int first = 0; first < chunks; first += STAGE_CHUNKS, feed.advance()) {
      feed.ring.await_empty(feed.at);
      fill(first, min(STAGE_CHUNKS, chunks - first));
    }
  }

  DEVICE static void stream_weights(const Record& record, Feed& feed) {
    const Work& work = *(const Work*)record.args;
    const TiledMatrix w = work.w;
    for (int pass = blockIdx.x; pass < work.passes(); pass += gridDim.x) {
      const u8* tiles = w.tile(work.slots.matrix(work.first_item(pass)) * w.tile_rows() + work.first_tile(pass), 0);
      const int tile_rows = min(TILES, w.tile_rows() - work.first_tile(pass));
      fill_pass(w.chunks, feed, [&](int first, int chunks) {
        feed.pace();
        feed.ring.fill(WEIGHTS, feed.at.stage, feed.stage(), STAGE_CHUNKS * TILE_BYTES, tiles + first * TILE_BYTES,
                             w.chunks * TILE_BYTES, tile_rows, chunks * TILE_BYTES);
      });
    }
  }

  DEVICE static void stream_inputs(const Record& record, Feed& feed) {
    const Work& work = *(const Work*)record.args;
    const int inputs = work.inputs(), pitch = work.x.stride * sizeof(bf16);
    for (int pass = blockIdx.x; pass < work.passes(); pass += gridDim.x) {
      const bf16* input = work.slots.input(work.x, work.first_item(pass));
      fill_pass(work.w.chunks, feed, [&](int first, int chunks) {
        feed.ring.fill(INPUTS, feed.at.stage, feed.stage() + WEIGHT_BYTES, INPUT_PITCH, input + first * TILE_COLS, pitch,
                              inputs, chunks * CHUNK_BYTES);
      });
    }
  }

  // This warp's share of one pass.
  DEVICE static void sum_pass(const Work& work, Feed& feed, float (&sums)[TILES][4]) {
    const int lane = lane_id(), warp = warp_id(), chunks = work.w.chunks;
    // Lanes with no row of their own repeat the last.
    const int input = WEIGHT_BYTES + min(lane % 8, work.inputs() - 1) * INPUT_PITCH + warp * CHUNK_BYTES + lane / 8 * 16;
#pragma unroll 1
    for (int first = 0; first < chunks; first += STAGE_CHUNKS, feed.advance()) {
      const u8* tiles = feed.stage() + warp * TILE_BYTES;
      feed.ring.await_full(feed.at);
      if (first + STAGE_CHUNKS <= chunks) {
        // Columns that advance together add their groups in turn. The order must not depend on DEPTH.
        constexpr int TOGETHER = GROUPS == 1 ? DEPTH : 1;
#pragma unroll
        for (int skip = 0; skip < STAGE_CHUNKS; skip += TOGETHER * WORKER_WARPS) {
          multiply<TOGETHER>(tiles + skip * TILE_BYTES, feed.stage() + input + skip * CHUNK_BYTES, lane, sums);
        }
      } else {
#pragma unroll 1
        for (int skip = 0; first + skip + warp < chunks; skip += WORKER_WARPS) {
          multiply<1>(tiles + skip * TILE_BYTES, feed.stage() + input + skip * CHUNK_BYTES, lane, sums);
        }
      }
      feed.ring.mark_empty(feed.at.stage);
    }
  }

  DEVICE static void run(const Record& record, Feed& feed) {
    // The results that one thread finishes, at most.
    constexpr int RESULTS = (MAX_ROWS * PASS_ROWS + WORKERS - 1) / WORKERS;
    struct Memory { float rescales[MAX_ROWS], partials[MAX_ROWS][WORKER_WARPS][PASS_ROWS]; };
    DYNAMIC_SHARED(shared);
    Memory& memory = *(Memory*)shared;
    const Work& work = *(const Work*)record.args;
    const int lane = lane_id(), warp = warp_id(), results = work.inputs() * PASS_ROWS;
    await_phase();
    // The last warps do this, since the first have results to prepare.
    const int own_row = WORKER_WARPS - 1 - warp;
    if (RESCALE && own_row < work.rows && blockIdx.x < work.passes()) memory.rescales[own_row] = work.epilogue.rescale(own_row);

    for (int pass = blockIdx.x; pass < work.passes(); pass += gridDim.x) {
      const auto each_result = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < RESULTS && i * WORKERS + warp * WARP_SIZE < results; i++) visit(i, i * WORKERS + (int)threadIdx.x);
      };
      OutputFragment<1> outputs[RESULTS];
      each_result([&](int i, int result) {
        const int item = work.first_item(pass) + min(result, results - 1) / PASS_ROWS;
        const int feature = work.first_tile(pass) * TILE_ROWS + result % PASS_ROWS;
        outputs[i].load(work.epilogue, {work.slots.row(item), work.slots.slot(item), work.slots.matrix(item), feature, result < results});
      });

      float sums[TILES][4] = {};
      sum_pass(work, feed, sums);

      if (pass != blockIdx.x) sync_first(WORKERS);
#pragma unroll
      for (int i = 0; i < 4 * TILES; i++) {
        const int t = i / 4, half = i % 4 / 2, row = 2 * (lane % 4) + i % 2;
        const float sum = sums[t][i % 4] * __int_as_float((127 - unit_exponent(half)) << 23);
        if (row < work.inputs()) memory.partials[row][warp][t * TILE_ROWS + pair_row(lane, half)] = sum;
      }
      sync_first(WORKERS);
      each_result([&](int i, int result) {
        float sum[1] = {};
#pragma unroll
        for (int from = 0; from < WORKER_WARPS; from++) {
          sum[0] += memory.partials[min(result, results - 1) / PASS_ROWS][from][result % PASS_ROWS];
        }
        outputs[i].store(work.epilogue, sum, RESCALE ? memory.rescales[outputs[i].place.row] : 1.0f);
      });
    }
  }
};
