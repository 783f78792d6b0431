// A matmul for many rows, on every GPU but Hopper: a multistage pipeline of `cp_async` and `mma`.
//
// The weights are the A operand, and are dequantized in registers. A warp takes several rows of tiles, so
// that each B fragment that it reads from shared memory feeds several instructions. Its accumulators leave no
// registers for producer warps, so every warp copies as well: its own weights, and a share of its slice's
// inputs.
//
// Slices let a narrow matrix keep every SM busy with large tiles for each warp, and need no reduction between
// blocks. Marlin divides K among warps too: https://arxiv.org/abs/2408.11743
//
// Defines: those of gemm_epilogue.cuh; BLOCKS_PER_SM; PASS_TOKENS, the tokens whose sums fit shared memory at
// once.
#include "gemm_adapters.cuh"
#include "gemm_epilogue.cuh"

constexpr int VECTOR_BYTES = CP_ASYNC_BYTES;
constexpr int TOKEN_VECTORS = K_TILE_BYTES / VECTOR_BYTES;
// One `ldmatrix` loads the B fragments of this many tokens, for one step along K.
constexpr int LOAD_TOKENS = LDMATRIX_COUNT / B_REGISTERS * MMA_N;

// Slices share nothing until the epilogue, so one can multiply while another waits.
DEVICE void sync_slice() {
    asm volatile("bar.sync %0, %1;" : : "r"(1 + slice_id()), "n"(SLICE_THREADS) : "memory");
}

// The offset of one vector of a token, within a slice's inputs.
DEVICE int swizzled_offset(int token, int vector) {
    return token * K_TILE_BYTES + (vector ^ (token % SWIZZLE_TOKENS)) * VECTOR_BYTES;
}

// A thread's share of the copies, one K tile after another. Whatever lies past an edge is filled with zeros.
template <int TOKENS>
struct Copier {
    static constexpr int ROUND_TOKENS = SLICE_THREADS / TOKEN_VECTORS;
    static constexpr int INPUT_ROUNDS = ceil_div(TOKENS, ROUND_TOKENS);
    static constexpr int WARP_BYTES = WARP_SIZE * VECTOR_BYTES;
    // A burst of copies holds up the loads of fragments, so they are spread over this many steps along K.
    // That takes registers, which the largest tiles can't spare.
    static constexpr int PARTS = WARP_TILES * TOKENS > 128 || STAGES == 2 ? 1 : TILE_K_STEPS;

    const GemmArgs& args;
    Stages stages;
    int token_count, tile_rows_left, k_tiles_left;
    const u8* inputs;
    const u8* weights;

    DEVICE Copier(const GemmArgs& args, Stages stages, const BlockTile& tile) : args(args), stages(stages) {
        const int first_tile_row = tile.first_tile_row + warp_in_slice() * WARP_TILES;
        token_count = tile.tokens.count;
        tile_rows_left = args.total_tile_rows - first_tile_row;
        k_tiles_left = tile.k_tile_count - slice_id();
        inputs =
            args.x[tile.tokens.first + first_token()] + slice_id() * K_TILE_BYTES + vector() * VECTOR_BYTES;
        weights = args.w.run(first_tile_row, 0) + window_offset(slice_id()) + lane_id() * VECTOR_BYTES;
    }

    // Starts one part of the copies for a stage.
    DEVICE void start(int stage, int part) const {
#pragma unroll
        for (int round = 0; round < INPUT_ROUNDS; round++) {
            if (round * PARTS / INPUT_ROUNDS == part) copy_inputs(stage, round);
        }
#pragma unroll
        for (int row = 0; row < WARP_TILES; row++) {
            if (row * PARTS / WARP_TILES == part) copy_tile(stage, row);
        }
    }

    // Ends a stage's group of copies, and moves on to the slice's next K tile.
    DEVICE void commit() {
        cp_async_commit();
        inputs += K_SLICES * K_TILE_BYTES;
        // Where there are twins, there is an even number of K tiles.
        const int twin = k_tiles_left & 1;
        weights += window_offset(twin + K_SLICES) - window_offset(twin);
        k_tiles_left -= K_SLICES;
    }

private:
    DEVICE static int first_token() {
        return threadIdx.x % SLICE_THREADS / TOKEN_VECTORS;
    }
    DEVICE static int vector() {
        return threadIdx.x % TOKEN_VECTORS;
    }

    DEVICE void copy_inputs(int stage, int round) const {
        const int token = first_token() + round * ROUND_TOKENS;
        if (TOKENS % ROUND_TOKENS != 0 && token >= TOKENS) return;
        u8* to = stages.inputs(stage) + slice_id() * SLICE_INPUT_BYTES + swizzled_offset(token, vector());
        cp_async(to, inputs + (u64)round * ROUND_TOKENS * args.x.stride,
                 k_tiles_left > 0 && token < token_count);
    }

    DEVICE void copy_tile(int stage, int row) const {
        u8* to = stages.weights(stage, warp_id()) + row * WINDOW_BYTES + lane_id() * VECTOR_BYTES;
        const u8* from = weights + (u64)row * args.w.chunks * TILE_BYTES;
#pragma unroll
        for (int at = 0; at < WINDOW_BYTES; at += WARP_BYTES) {
            const bool is_in_tile =
                at + WARP_BYTES <= WINDOW_BYTES || at + lane_id() * VECTOR_BYTES < WINDOW_BYTES;
            if (is_in_tile) cp_async(to + at, from + at, k_tiles_left > 0 && row < tile_rows_left);
        }
    }
};

// A warp's operands for one step along K.
template <int TOKENS>
struct Fragments {
    u32 a[WARP_TILES][A_REGISTERS] = {};
    u32 b[TOKENS / MMA_N * B_REGISTERS] = {};

    DEVICE void load(TileWeights (&weights)[WARP_TILES], const u8* inputs, int step) {
        const int matrix = lane_id() / LDMATRIX_ROWS;
        const int token = matrix / B_REGISTERS * MMA_N + lane_id() % LDMATRIX_ROWS;
        const u8* row = inputs + swizzled_offset(token, step * B_REGISTERS + matrix % B_REGISTERS);
#pragma unroll
        for (int i = 0; i < TOKENS / LOAD_TOKENS; i++) {
            ldmatrix(b + i * LDMATRIX_COUNT, row + i * LOAD_TOKENS * K_TILE_BYTES);
        }
#pragma unroll
        for (int i = 0; i < WARP_TILES * A_REGISTERS; i++) {
            const int row = i / A_REGISTERS;
            a[row][i % A_REGISTERS] = weights[row].dequantized(step * A_REGISTERS + i % A_REGISTERS);
        }
    }

    DEVICE void multiply(WarpSums& sums) const {
#pragma unroll
        for (int n = 0; n < TOKENS / MMA_N; n++) {
#pragma unroll
            for (int row = 0; row < WARP_TILES; row++) {
                mma(sums[row] + n * C_REGISTERS, a[row], b + n * B_REGISTERS);
            }
        }
    }
};

// Multiplies the first TOKENS tokens. The multiplications lag one step behind the loads of their fragments,
// even from one stage to the next, so the tensor cores have work while a warp begins a stage.
template <int TOKENS>
DEVICE void main_loop(const GemmArgs& args, Stages stages, const BlockTile& tile, WarpSums& sums) {
    Copier<TOKENS> copier(args, stages, tile);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
#pragma unroll
        for (int part = 0; part < TILE_K_STEPS; part++) {
            copier.start(stage, part);
        }
        copier.commit();
    }

    Fragments<TOKENS> pending;
    int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (int k_tile = slice_id(); k_tile < tile.k_tile_count; k_tile += K_SLICES) {
        cp_async_wait<STAGES - 2>();
        sync_slice();
        TileWeights weights[WARP_TILES];
#pragma unroll
        for (int row = 0; row < WARP_TILES; row++) {
            const u8* window = stages.weights(stage, warp_id()) + row * WINDOW_BYTES;
            weights[row].load(Tile::in_window(window, k_tile));
        }
#pragma unroll
        for (int step = 0; step < TILE_K_STEPS; step++) {
            Fragments<TOKENS> next;
            next.load(weights, stages.inputs(stage) + slice_id() * SLICE_INPUT_BYTES, step);
            copier.start(free_stage, step);
            pending.multiply(sums);
            pending = next;
        }
        copier.commit();
        free_stage = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    pending.multiply(sums);
    cp_async_wait<0>();
}

// An expert's tile is seldom full, so a stack has a loop for each quarter of it, and runs the shortest that
// will do.
template <int TOKENS = TILE_TOKENS>
DEVICE void run_shortest_loop(const GemmArgs& args, Stages stages, const BlockTile& tile, WarpSums& sums) {
    constexpr int FEWER = TOKENS - (TILE_TOKENS / 4 > LOAD_TOKENS ? TILE_TOKENS / 4 : LOAD_TOKENS);
    if constexpr (STACK == PER_EXPERT && FEWER > 0) {
        if (tile.tokens.count <= FEWER) return run_shortest_loop<FEWER>(args, stages, tile, sums);
    }
    main_loop<TOKENS>(args, stages, tile, sums);
}

KERNEL(CONSUMER_THREADS, BLOCKS_PER_SM) gemm(const GemmArgs args) {
    DYNAMIC_SHARED(shared);
    await_previous_kernel();
    const BlockTile tile(args);
    if (tile.tokens.count == 0) return;

    prefetch_residual<CONSUMER_THREADS>(args, tile);
    WarpSums sums = {};
    WarpAdapters(args, tile).expand(sums);
    run_shortest_loop(args, Stages{shared}, tile, sums);
    store_results(args, tile, TokenInfo::look_up(args, tile.tokens), sums, *(Staging*)shared);
}
