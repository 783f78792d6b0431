// A matrix product for many rows. A block multiplies 64 weight rows for each of its warpgroups by TOKENS inputs.
//
// The weights are the first operand, so they go from codes to registers and are never stored dequantized. Two
// more warps fill a ring with one column of tiles and the inputs that meet it. On Hopper, a cluster of blocks
// along the grid's z may share the columns out, and add up their sums through each other's shared memory.
//
// Defines: those of matmul.cuh; WARPGROUPS, TOKENS and BLOCKS_PER_SM; on Hopper, the operand lists
// WGMMA_TEXT and WGMMA_SUMS, which the preprocessor can't count out.
#include "job.cuh"
#include "operand.cuh"
#include "matmul.cuh"
#include "ring.cuh"

constexpr int WARPS = 4 * WARPGROUPS, CONSUMERS = WARPS * WARP_SIZE;
constexpr int BLOCK_ROWS = WARPS * TILE_ROWS;
// A token's 64 inputs are eight 16-byte pieces, and piece i is stored at i ^ token % 8.
constexpr int TOKEN_BYTES = TILE_COLS * sizeof(bf16), INPUT_BYTES = TOKENS * TOKEN_BYTES;
constexpr int WEIGHT_BYTES = WARPS * TILE_BYTES;
// The padding spreads a warp's sums over all the banks.
constexpr int SUMS_PITCH = BLOCK_ROWS + 4;
// So many sums need the registers of a whole warpgroup of producers.
constexpr bool SHARE_REGISTERS = TOKENS > 128;

struct alignas(64) TensorMap { u8 opaque[128]; };

struct Stages {
  u8* start;
  int count;
  DEVICE u8* input(int stage) const { return start + stage * INPUT_BYTES; }
  DEVICE u8* weights(int stage) const { return input(count) + stage * WEIGHT_BYTES; }
};

// What one block multiplies.
struct Share {
  TiledMatrix w;
  Job job;
  int tile_row, first_chunk, chunks;
};

#if HOPPER
typedef TensorMap WeightSource;
typedef TensorMap InputSource;

DEVICE void fill_weights(Ring& ring, int stage, u8* to, const TensorMap& map, const Share& share, int chunk) {
  // The map sees a tile as runs of at most 2 KiB.
  ring.fill_from_map(WEIGHTS, stage, to, &map, chunk * ceil_div(TILE_BYTES, 2048), share.tile_row, WEIGHT_BYTES);
}

DEVICE void fill_inputs(Ring& ring, int stage, u8* to, const TensorMap& map, const Share& share, int chunk) {
  ring.fill_from_map(INPUTS, stage, to, &map, chunk, share.job.first, INPUT_BYTES);
}

// Starts this stage's products and waits for the last stage's, so `operand` must stay as it is for one more.
DEVICE void multiply(float (&sums)[TOKENS / 2], const u32 (&operand)[PAIRS], const u8* input) {
  constexpr u64 SWIZZLED_128 = 1ull << 62, EIGHT_TOKENS_APART = u64(8 * TOKEN_BYTES / 16) << 32;
  const u64 descriptor = SWIZZLED_128 | EIGHT_TOKENS_APART | (shared_address(input) & 0x3ffff) / 16;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; step++) {
    const u32* a = operand + 4 * step;
    asm volatile(WGMMA_TEXT : WGMMA_SUMS(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor + 2 * step));
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

DEVICE void await_products(float (&sums)[TOKENS / 2]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : WGMMA_SUMS(sums) :: "memory");
}

DEVICE void sync_sharers() {
  if (gridDim.z == 1) return sync_first(CONSUMERS);
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
DEVICE const float* in_block(const float* own, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
  return own;
}
#else
typedef int WeightSource;  // the rows of tiles in all
typedef Rows<bf16> InputSource;

DEVICE void fill_weights(Ring& ring, int stage, u8* to, int tile_rows, const Share& share, int chunk) {
  ring.fill(WEIGHTS, stage, to, TILE_BYTES, share.w.tile(share.tile_row, chunk), share.w.chunks * TILE_BYTES,
                  min(WARPS, tile_rows - share.tile_row), TILE_BYTES);
}

DEVICE void fill_inputs(Ring& ring, int stage, u8* to, const Rows<bf16>& x, const Share& share, int chunk) {
  const int piece = lane_id() % 8;
  for (int token = lane_id() / 8; token < share.job.count; token += WARP_SIZE / 8) {
    copy_16(to + token * TOKEN_BYTES + (piece ^ token % 8) * 16, x[share.job.first + token] + chunk * TILE_COLS + piece * 8);
  }
  ring.mark_full(INPUTS, stage);
}

DEVICE void multiply(float (&sums)[TOKENS / 2], const u32 (&operand)[PAIRS], const u8* input) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
#pragma unroll
    for (int eight = 0; eight < TOKENS / 8; eight++) {
      const int token = lane_id() % 8, piece = 4 * half + lane_id() / 8;
      u32 x[4];
      load_matrices(x, input + (8 * eight + token) * TOKEN_BYTES + (piece ^ token) * 16);
      mma(sums + 4 * eight, operand + 8 * half, x);
      mma(sums + 4 * eight, operand + 8 * half + 4, x + 2);
    }
  }
}

DEVICE void await_products(float (&)[TOKENS / 2]) {}
DEVICE void sync_sharers() { sync_first(CONSUMERS); }
DEVICE const float* in_block(const float* own, int) { return own; }
#endif

// Calls `fill(stage, chunk)` for each of the block's columns of tiles, once there is room for it.
template <class Fill> DEVICE void each_stage(Ring& ring, Stages stages, const Share& share, Fill fill) {
  Cursor at;
#pragma unroll 1
  for (int i = 0; i < share.chunks; i++, at.advance(stages.count)) {
    ring.await_empty(at);
    fill(at.stage, share.first_chunk + i);
  }
}

// Leaves the block's sums at the start of the ring, a token after another.
DEVICE void consume(Ring& ring, Stages stages, int chunks) {
  float sums[TOKENS / 2] = {};
  u32 even[PAIRS], odd[PAIRS];
  Cursor at;
  int previous = -1;
  const auto take = [&](u32 (&operand)[PAIRS]) {
    ring.await_full(at);
    dequantize(stages.weights(at.stage) + warp_id() * TILE_BYTES, operand);
    multiply(sums, operand, stages.input(at.stage));
    if (previous >= 0) ring.mark_empty(previous);
    previous = at.stage;
    at.advance(stages.count);
  };
  for (int i = 0; i + 1 < chunks; i += 2) take(even), take(odd);
  if (chunks % 2) take(even);
  await_products(sums);

  sync_first(CONSUMERS);
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    const int token = 8 * (i / 4) + 2 * (lane_id() % 4) + i % 2;
    ((float*)stages.start)[token * SUMS_PITCH + warp_id() * TILE_ROWS + pair_row(lane_id(), i / 2)] = sums[i];
  }
}

// A thread takes four features of every eighth token, and the blocks of a cluster take such eights in turn.
DEVICE void finish_sums(const float* sums, const Job& job, const Jobs& jobs, const Slots& slots,
                        const float* rescales, const Epilogue& epilogue) {
  // Tokens whose loads overlap.
  constexpr int RUN = TOKENS >= 64 ? 4 : 2;
  const int feature = threadIdx.x % (BLOCK_ROWS / 4) * 4, apart = 8 * gridDim.z;
  for (int first = 8 * blockIdx.z; first < job.count; first += RUN * apart) {
    const auto token_of = [&](int i) { return first + i * apart + (int)threadIdx.x / (BLOCK_ROWS / 4); };
    OutputFragment<4> outputs[RUN];
    float rescale[RUN], totals[RUN][4] = {};
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const int item = jobs.item(job.first + min(token_of(i), job.count - 1));
      const int row = slots.row(item);
      outputs[i].load(epilogue, {row, slots.slot(item), job.matrix, (int)blockIdx.y * BLOCK_ROWS + feature, token_of(i) < job.count});
      rescale[i] = RESCALE ? rescales[row] : 1.0f;
    }
    for (int block = 0; block < gridDim.z; block++) {
      const float* from = gridDim.z == 1 ? sums : in_block(sums, block);
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const auto part = *(const Pack<float, 4>*)(from + min(token_of(i), TOKENS - 1) * SUMS_PITCH + feature);
#pragma unroll
        for (int j = 0; j < 4; j++) totals[i][j] += part.at[j];
      }
    }
#pragma unroll
    for (int i = 0; i < RUN; i++) outputs[i].store(epilogue, totals[i], rescale[i]);
  }
}

// The grid is jobs, runs of weight rows, and shares of the columns.
KERNEL(CONSUMERS + (SHARE_REGISTERS ? 4 : 2) * WARP_SIZE, BLOCKS_PER_SM)
gemm(const __grid_constant__ WeightSource weights, const __grid_constant__ InputSource x, TiledMatrix w, Slots slots,
     Jobs jobs, const float* rescales, int stage_count, Epilogue epilogue) {
  DYNAMIC_SHARED(shared);
  __shared__ Ring ring;
  ring.init(WARPS);
  // The swizzle is a function of the address, so eight tokens must start where it does.
  const Stages stages{shared + (0u - shared_address(shared)) % (8 * TOKEN_BYTES), stage_count};

  if (STACK != ONE_MATRIX) await_inputs();
  Share share{w, jobs.at(blockIdx.x, TOKENS)};
  if (share.job.count == 0) return;
  share.tile_row = share.job.matrix * w.tile_rows() + blockIdx.y * WARPS;
  share.first_chunk = w.chunks * blockIdx.z / gridDim.z;
  share.chunks = w.chunks * (blockIdx.z + 1) / gridDim.z - share.first_chunk;

  if (uniform_warp_id() >= WARPS) {
    if constexpr (SHARE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (uniform_warp_id() == WARPS) {
      each_stage(ring, stages, share, [&](int stage, int chunk) { fill_weights(ring, stage, stages.weights(stage), weights, share, chunk); });
    } else if (uniform_warp_id() == WARPS + 1) {
      await_inputs();
      each_stage(ring, stages, share, [&](int stage, int chunk) { fill_inputs(ring, stage, stages.input(stage), x, share, chunk); });
      start_next_kernel();
    }
  } else {
    if constexpr (SHARE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(ring, stages, share.chunks);
    await_inputs();
    sync_sharers();
    finish_sums((const float*)stages.start, share.job, jobs, slots, rescales, epilogue);
    // Others may still be reading this block's sums.
    if (gridDim.z > 1) sync_sharers();
  }
}
