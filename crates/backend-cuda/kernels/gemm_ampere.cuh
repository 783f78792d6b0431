// The instructions of gemm.cu on every GPU but Hopper: `cp_async` and `mma`. K is never split.
//
// Defines: those of gemm.cu.
#ifndef GEMM_AMPERE_CUH
#define GEMM_AMPERE_CUH
#include "gemm_tile.cuh"

// The offset in a stage of one vector of a token's inputs.
DEVICE int swizzled_offset(int token, int vector) {
    return token * CHUNK_BYTES + (vector ^ (token % SWIZZLE_TOKENS)) * VECTOR_BYTES;
}

// Where the producers copy from.
struct Sources {
    const GemmArgs& args;

    DEVICE void load_weights(Ring& ring, int stage, u8* to, const BlockTile& tile, int chunk) const {
        RowCopy copy;
        copy.to = to;
        copy.to_pitch = TILE_BYTES;
        copy.from = args.w.tile(tile.first_tile_row, chunk);
        copy.from_pitch = args.w.chunks * TILE_BYTES;
        copy.rows = min(CONSUMER_WARPS, args.total_tile_rows - tile.first_tile_row);
        copy.row_bytes = TILE_BYTES;
        ring.fill(WEIGHTS, stage, copy);
    }

    DEVICE void load_inputs(Ring& ring, int stage, u8* to, const BlockTile& tile, int chunk) const {
        constexpr int VECTOR_LEN = VECTOR_BYTES / sizeof(bf16);
        const int vector = lane_id() % TOKEN_VECTORS;
        for (int token = lane_id() / TOKEN_VECTORS; token < tile.tokens.count;
             token += WARP_SIZE / TOKEN_VECTORS) {
            const bf16* from = args.x[tile.tokens.first + token] + chunk * TILE_COLS + vector * VECTOR_LEN;
            cp_async(to + swizzled_offset(token, vector), from);
        }
        ring.commit(INPUTS, stage);
    }
};

DEVICE void multiply_stage(float (&sums)[ACCUMULATORS], const u32 (&weights)[PAIRS], const u8* inputs) {
    // One `ldmatrix` loads the B fragments of 8 tokens for two steps along K.
    constexpr int LOAD_K_STEPS = LDMATRIX_COUNT / B_REGISTERS;
#pragma unroll
    for (int step = 0; step < TILE_K_STEPS; step += LOAD_K_STEPS) {
#pragma unroll
        for (int n = 0; n < TILE_TOKENS / MMA_N; n++) {
            const int vector = step * B_REGISTERS + lane_id() / LDMATRIX_ROWS;
            u32 b[LDMATRIX_COUNT];
            ldmatrix(b, inputs + n * SWIZZLE_BYTES + swizzled_offset(lane_id() % LDMATRIX_ROWS, vector));
            mma(sums + n * C_REGISTERS, weights + step * A_REGISTERS, b);
            mma(sums + n * C_REGISTERS, weights + (step + 1) * A_REGISTERS, b + B_REGISTERS);
        }
    }
}

// `mma` is synchronous.
DEVICE void wait_for_last_stage(float (&)[ACCUMULATORS]) {}

DEVICE void sync_k_splits() {
    sync_first_threads(CONSUMER_THREADS);
}

DEVICE const float* in_k_split(const float* own, int) {
    return own;
}
#endif
