// The shape of one block's work in gemm.cu, which its Hopper and Ampere instructions share.
//
// A stage of the ring is one chunk: a weight tile for each consumer warp, and the 64 columns of each token
// that meet those tiles. The inputs of all the stages come first, since they must be aligned to
// SWIZZLE_BYTES.
//
//   +----------+----------+-----+-----------+-----------+-----+
//   | inputs 0 | inputs 1 | ... | weights 0 | weights 1 | ... |
//   +----------+----------+-----+-----------+-----------+-----+
//
// The inputs have the 128-byte swizzle of the TMA and `wgmma`, which avoids bank conflicts without padding. A
// token's 128 bytes are eight vectors, and vector v is stored at position v ^ (token % 8):
//
//   token 0   0 1 2 3 4 5 6 7
//   token 1   1 0 3 2 5 4 7 6
//   token 2   2 3 0 1 6 7 4 5
//   ...
//   token 7   7 6 5 4 3 2 1 0
//
// Defines: those of gemm.cu.
#ifndef GEMM_TILE_CUH
#define GEMM_TILE_CUH
#include "dequantize.cuh"
#include "ring.cuh"
#include "token_tiles.cuh"

HOST_STRUCT(GemmArgs);

constexpr int WARPGROUP_WARPS = 4;
constexpr int CONSUMER_WARPS = WARPGROUPS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;
constexpr int BLOCK_FEATURES = CONSUMER_WARPS * TILE_ROWS;

constexpr int STAGE_INPUT_BYTES = TILE_TOKENS * CHUNK_BYTES;
constexpr int STAGE_WEIGHT_BYTES = CONSUMER_WARPS * TILE_BYTES;

constexpr int VECTOR_BYTES = 16;
constexpr int TOKEN_VECTORS = CHUNK_BYTES / VECTOR_BYTES;
// The swizzle repeats after this many tokens.
constexpr int SWIZZLE_TOKENS = 8;
constexpr int SWIZZLE_BYTES = SWIZZLE_TOKENS * CHUNK_BYTES;

// A lane's accumulators: a C fragment for every 8 tokens.
constexpr int ACCUMULATORS = TILE_TOKENS / MMA_N * C_REGISTERS;

struct Stages {
    u8* start;
    int count;

    DEVICE u8* inputs(int stage) const {
        return start + stage * STAGE_INPUT_BYTES;
    }
    DEVICE u8* weights(int stage) const {
        return inputs(count) + stage * STAGE_WEIGHT_BYTES;
    }
};

// What one block multiplies.
struct BlockTile {
    TokenTile tokens;
    // Counted from the top of the whole stack.
    int first_tile_row;
    int first_chunk, chunk_count;
};
#endif
