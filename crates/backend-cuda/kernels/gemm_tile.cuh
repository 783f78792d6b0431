// The shape of one block's work in a GEMM, on any GPU.
//
// A block multiplies BLOCK_FEATURES weight rows by a tile of TILE_TOKENS inputs. Each of its consumer warps
// takes WARP_TILES rows of weight tiles, and all the tokens. The warps may form several slices, which have
// the same rows and divide K between them. With 8 warps in 2 slices:
//
//                 K tile 0   K tile 1   K tile 2   ...
//               +----------+----------+----------+--
//   WARP_TILES  |  warp 0  |  warp 4  |  warp 0  |
//   WARP_TILES  |  warp 1  |  warp 5  |  warp 1  |
//   WARP_TILES  |  warp 2  |  warp 6  |  warp 2  |
//   WARP_TILES  |  warp 3  |  warp 7  |  warp 3  |
//               +----------+----------+----------+--
//
// A K tile is 128 bytes of each input, which is one chunk in bf16 and two in FP8. A stage in shared memory
// holds one K tile for each slice. The inputs of all the stages come first, since they must be aligned to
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
// Defines: those of adapters.cuh; CONSUMER_WARPS, WARP_TILES, K_SLICES, TILE_TOKENS, STAGES and FP8_INPUTS.
#ifndef GEMM_TILE_CUH
#define GEMM_TILE_CUH
#include "adapters.cuh"
#include "gemm_weights.cuh"
#include "token_tiles.cuh"

HOST_STRUCT(GemmArgs);

constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;
constexpr int SLICE_WARPS = CONSUMER_WARPS / K_SLICES;
constexpr int SLICE_THREADS = SLICE_WARPS * WARP_SIZE;
constexpr int BLOCK_TILE_ROWS = SLICE_WARPS * WARP_TILES;
constexpr int BLOCK_FEATURES = BLOCK_TILE_ROWS * TILE_ROWS;

constexpr int K_TILE_BYTES = CHUNK_BYTES;
constexpr int K_TILE_CHUNKS = FP8_INPUTS ? 2 : 1;

constexpr int SLICE_INPUT_BYTES = TILE_TOKENS * K_TILE_BYTES;
constexpr int STAGE_INPUT_BYTES = K_SLICES * SLICE_INPUT_BYTES;
constexpr int WARP_WEIGHT_BYTES = WARP_TILES * K_TILE_CHUNKS * WINDOW_BYTES;
constexpr int STAGE_WEIGHT_BYTES = CONSUMER_WARPS * WARP_WEIGHT_BYTES;
// The TMA copies only to multiples of this.
constexpr int BOX_ALIGNMENT = 128;
constexpr int STAGE_WEIGHT_PITCH = ceil_div(STAGE_WEIGHT_BYTES, BOX_ALIGNMENT) * BOX_ALIGNMENT;

// The swizzle repeats after this many tokens.
constexpr int SWIZZLE_TOKENS = 8;
constexpr int SWIZZLE_BYTES = SWIZZLE_TOKENS * K_TILE_BYTES;

// A lane's accumulators for one row of tiles and this many tokens: a C fragment for every 8.
DEVICE constexpr int accumulators(int tokens) {
    return tokens / MMA_N * C_REGISTERS;
}
constexpr int ACCUMULATORS = accumulators(TILE_TOKENS);
typedef float WarpSums[WARP_TILES][ACCUMULATORS];

DEVICE int slice_id() {
    return K_SLICES == 1 ? 0 : threadIdx.x / SLICE_THREADS;
}

DEVICE int warp_in_slice() {
    return warp_id() % SLICE_WARPS;
}

struct Stages {
    u8* start;

    DEVICE u8* inputs(int stage) const {
        return start + stage * STAGE_INPUT_BYTES;
    }
    DEVICE u8* weights(int stage, int warp) const {
        return inputs(STAGES) + stage * STAGE_WEIGHT_PITCH + warp * WARP_WEIGHT_BYTES;
    }
};

// What one block multiplies. The grid's x is the token tile, and its z the split of K among blocks. Its y is
// the feature tile, which is a run of BLOCK_FEATURES weight rows.
//
// With HALF_TILES, each of the last few feature tiles goes to two blocks, which take half of the tokens each.
// That shortens a last wave that would leave most SMs idle.
struct BlockTile {
    TokenTile tokens;
    int feature_tile;
    // Counted from the top of the whole stack.
    int first_tile_row;
    int first_k_tile, k_tile_count;

    DEVICE explicit BlockTile(const GemmArgs& args) {
        tokens = args.tiles.at(blockIdx.x, TILE_TOKENS);
        feature_tile = blockIdx.y;
        const int half = feature_tile - args.whole_feature_tiles;
        if (HALF_TILES && half >= 0) {
            const int skipped = half % 2 * (TILE_TOKENS / 2);
            feature_tile = args.whole_feature_tiles + half / 2;
            tokens.first += skipped;
            tokens.count = min(tokens.count - skipped, TILE_TOKENS / 2);
        }
        first_tile_row = tokens.matrix * args.w.tile_rows() + feature_tile * BLOCK_TILE_ROWS;
        // A split of K never parts twins.
        constexpr int TOGETHER = TWO_LEVELS ? 2 : 1;
        const int parts = ceil_div(args.w.chunks, K_TILE_CHUNKS * TOGETHER);
        first_k_tile = parts * blockIdx.z / gridDim.z * TOGETHER;
        k_tile_count = parts * (blockIdx.z + 1) / gridDim.z * TOGETHER - first_k_tile;
    }

    // Whether the block loads and multiplies only the first half of its tile of tokens.
    DEVICE bool is_half() const {
        return HALF_TILES && tokens.count <= TILE_TOKENS / 2;
    }
};
#endif
