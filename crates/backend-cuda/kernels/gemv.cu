// A matrix product for up to 8 rows, which is bound by reading the weights.
//
// One block an SM. Its last warp streams weights into a ring, starting before the input exists. The other
// warps take a stage's tiles in turn and multiply raw codes on the tensor cores, where 8 rows cost what one
// does; scale and bias are applied once a group. A row's sums run in the same order whatever rows are beside it.
//
// Defines: those of product.cuh; TILES, the rows of tiles in a pass; DEPTH, the tiles of each that one warp
// takes from a stage.
#include "operand.cuh"
#include "product.cuh"
#include "ring.cuh"

constexpr int MAX_ROWS = 8;
constexpr int CONSUMERS = WARPS * TEAM;
constexpr int STAGE_CHUNKS = WARPS * DEPTH;
constexpr int WEIGHT_BYTES = TILES * STAGE_CHUNKS * TILE_BYTES;
// The padding puts each input row in different banks.
constexpr int INPUT_PITCH = STAGE_CHUNKS * TILE_COLS * sizeof(bf16) + 16;
constexpr int PASS_ROWS = TILES * TILE_ROWS;

// The block's work: passes over the whole input, each for TILES rows of tiles of one matrix.
struct Work {
  Matrix w;
  Slots slots;
  int rows, stages;
  u8* shared;

  // A stack's matrices each meet one row; a lone matrix meets them all.
  DEVICE int inputs() const { return STACK == ONE_MATRIX ? rows : 1; }
  DEVICE int passes_per_matrix() const { return ceil_div(w.rows, PASS_ROWS); }
  DEVICE int passes() const { return passes_per_matrix() * (STACK == ONE_MATRIX ? 1 : rows * slots.count); }
  DEVICE int first_item(int pass) const { return STACK == ONE_MATRIX ? 0 : pass / passes_per_matrix(); }
  DEVICE int first_tile(int pass) const { return (pass - first_item(pass) * passes_per_matrix()) * TILES; }

  DEVICE u8* weights(int stage) const { return shared + stage * (WEIGHT_BYTES + inputs() * INPUT_PITCH); }
  DEVICE u8* input(int stage, int row) const { return weights(stage) + WEIGHT_BYTES + row * INPUT_PITCH; }
  // Each warp's sums for a pass, after the ring.
  DEVICE float* partial(int row, int warp) const { return (float*)weights(stages) + (row * WARPS + warp) * PASS_ROWS; }
};

// The stages that a block fills, in order.
struct Fill {
  int pass = blockIdx.x, chunk = 0, matrix = 0;
  Cursor at;

  DEVICE int chunks(const Work& work) const { return min(STAGE_CHUNKS, work.w.chunks - chunk); }

  DEVICE void copy_weights(const Work& work, Ring& ring) {
    if (chunk == 0) matrix = work.slots.matrix(work.first_item(pass));
    const int first = work.first_tile(pass), tile_rows = work.w.tile_rows();
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      if (first + t >= tile_rows) break;
      ring.stream(at.stage, work.weights(at.stage) + t * STAGE_CHUNKS * TILE_BYTES,
                  work.w.tile(matrix * tile_rows + first + t, chunk), chunks(work) * TILE_BYTES);
    }
  }

  DEVICE void copy_inputs(const Work& work, Ring& ring, Rows<bf16> x) {
    for (int row = 0; row < work.inputs(); row++) {
      const bf16* input = work.slots.input(x, work.first_item(pass) + row) + chunk * TILE_COLS;
      ring.copy(at.stage, work.input(at.stage, row), input, chunks(work) * TILE_COLS * sizeof(bf16));
    }
    ring.mark_full(at.stage);
  }

  DEVICE void advance(const Work& work) {
    at.advance(work.stages);
    chunk += STAGE_CHUNKS;
    if (chunk >= work.w.chunks) chunk = 0, pass += gridDim.x;
  }
};

DEVICE void produce(const Work& work, Ring& ring, Rows<bf16> x, int lead) {
  const int total = ceil_div(work.passes() - blockIdx.x, gridDim.x) * ceil_div(work.w.chunks, STAGE_CHUNKS);
  // Which expert to read is itself an input.
  const int early = STACK == PER_EXPERT ? 0 : min(total, work.stages);
  Fill ahead, fill;
  for (int i = 0; i < early; i++, ahead.advance(work)) ahead.copy_weights(work, ring);
  // The next kernel's first loads should queue just behind this one's last, to keep the memory busy while
  // this one finishes.
  if (lead >= 0 && total - lead <= early) start_next_kernel();
  await_inputs();
  fill.matrix = ahead.matrix;
  for (int i = 0; i < total; i++, fill.advance(work)) {
    if (i >= early) {
      ring.await_empty(fill.at);
      fill.copy_weights(work, ring);
    }
    fill.copy_inputs(work, ring, x);
    if (i + 1 + abs(lead) >= total) start_next_kernel();
  }
}

// Adds one column of tiles, times this lane's share of the inputs there.
DEVICE void multiply(const u8* first_tile, const u8* input, float (&sums)[TILES][4]) {
  constexpr int STEPS = GROUP / 16;
  u32 x[8];
  load_matrices(x, input);
  load_matrices(x + 4, input + 64);

  // A group's products start from minus what CODE_OFFSET adds to them. That is also a multiple of the
  // inputs' sum, which the bias needs.
  float start[GROUPS][4] = {};
  if (CODE == AFFINE) {
    const u32 pair = __float_as_uint(-CODE_OFFSET) / 0x10000 * 0x10001, minus_offset[4] = {pair, pair, pair, pair};
#pragma unroll
    for (int step = 0; step < 4; step++) mma(start[step / STEPS], minus_offset, x + 2 * step);
  }

#pragma unroll
  for (int t = 0; t < TILES; t++) {
    const u8* tile = first_tile + t * STAGE_CHUNKS * TILE_BYTES;
    Codes codes;
    codes.load(tile, lane_id());
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      float products[4] = {start[group][0], start[group][1], start[group][2], start[group][3]};
#pragma unroll
      for (int step = group * STEPS; step < (group + 1) * STEPS; step++) {
        u32 operand[4];
#pragma unroll
        for (int i = 0; i < 4; i++) operand[i] = raw_pair(codes, 4 * step + i);
        mma(QUANTIZED ? products : sums[t], operand, x + 2 * step);
      }
      if (!QUANTIZED) continue;
      const Scales scales = *scales_at(tile, lane_id(), group);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        sums[t][i] = fmaf(scale_of(scales, i / 2), products[i], sums[t][i]);
        if (CODE == AFFINE) sums[t][i] = fmaf(bias_of(scales, i / 2), start[group][i % 2] * (-1 / CODE_OFFSET), sums[t][i]);
      }
    }
  }
}

DEVICE void consume(const Work& work, Ring& ring, const Finish& finish) {
  // The results that one thread finishes, at most.
  constexpr int RESULTS = (MAX_ROWS * PASS_ROWS + CONSUMERS - 1) / CONSUMERS;
  __shared__ float rescales[MAX_ROWS];
  const int lane = lane_id(), warp = warp_id(), results = work.inputs() * PASS_ROWS;
  // Lanes with no row of their own repeat the last.
  const int input_row = min(lane % 8, work.inputs() - 1);
  if (ALL_TRIGGER) start_next_kernel();
  await_inputs();
  if (RESCALE && warp < work.rows) rescales[warp] = finish.rescale(warp);

  Cursor at;
  for (int pass = blockIdx.x; pass < work.passes(); pass += gridDim.x) {
    Finisher<1> finishers[RESULTS];
#pragma unroll
    for (int i = 0; i < RESULTS; i++) {
      const int result = i * CONSUMERS + threadIdx.x, item = work.first_item(pass) + min(result, results - 1) / PASS_ROWS;
      const int feature = work.first_tile(pass) * TILE_ROWS + result % PASS_ROWS;
      finishers[i].load(finish, {work.slots.row(item), work.slots.slot(item), work.slots.matrix(item), feature, result < results});
    }

    float sums[TILES][4] = {};
    for (int first = 0; first < work.w.chunks; first += STAGE_CHUNKS, at.advance(work.stages)) {
      const u8* tiles = work.weights(at.stage) + warp * TILE_BYTES;
      const u8* input = work.input(at.stage, input_row) + warp * TILE_COLS * sizeof(bf16) + lane / 8 * 16;
      const auto take = [&](int d) { multiply(tiles + d * WARPS * TILE_BYTES, input + d * WARPS * TILE_COLS * sizeof(bf16), sums); };
      ring.await_full(at);
      if (first + STAGE_CHUNKS <= work.w.chunks) {
#pragma unroll
        for (int d = 0; d < DEPTH; d++) take(d);
      } else {
        for (int d = 0; first + d * WARPS + warp < work.w.chunks; d++) take(d);
      }
      ring.mark_empty(at.stage);
    }

    if (pass != blockIdx.x) sync_first<CONSUMERS>();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = 2 * (lane % 4) + i % 2;
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        if (row < work.inputs()) work.partial(row, warp)[t * TILE_ROWS + pair_row(lane, i / 2)] = sums[t][i];
      }
    }
    sync_first<CONSUMERS>();
#pragma unroll
    for (int i = 0; i < RESULTS; i++) {
      if (i * CONSUMERS + warp * TEAM >= results) break;
      const int result = min(i * CONSUMERS + (int)threadIdx.x, results - 1);
      float sum[1] = {};
#pragma unroll
      for (int from = 0; from < WARPS; from++) sum[0] += work.partial(result / PASS_ROWS, from)[result % PASS_ROWS];
      finishers[i].store(finish, sum, RESCALE ? rescales[finishers[i].place.row] : 1.0f);
    }
  }
}

// Two blocks fit an SM, so that this kernel and the next overlap.
KERNEL(CONSUMERS + TEAM, 2) gemv(Matrix w, Rows<bf16> x, Slots slots, int rows, int stages, Finish finish, int lead) {
  DYNAMIC_SHARED(shared);
  __shared__ Ring ring;
  ring.init(WARPS);
  const Work work{w, slots, rows, stages, shared};
  if (warp_id() == WARPS) produce(work, ring, x, lead);
  else consume(work, ring, finish);
}
