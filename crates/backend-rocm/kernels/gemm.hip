// A matmul on the matrix cores, which dequantizes its weights as it reads them.
//
// A block finds BLOCK_TILES * 16 features of BLOCK_ITEMS items, over one chunk of 64 columns at a time. Each
// warp dequantizes one tile of the chunk into LDS. Then each wave multiplies two of those tiles by its share
// of the items, while the next chunk is being loaded into registers.
//
// This is how 4 waves divide a block of 4 tiles and 64 items. Each cell is one accumulator of mma.cuh.
//
//                     tile 0   tile 1   tile 2   tile 3
//                   +--------+--------+--------+--------+
//     items  0-15   | wave 0 | wave 0 | wave 1 | wave 1 |
//     items 16-31   | wave 0 | wave 0 | wave 1 | wave 1 |
//                   +--------+--------+--------+--------+
//     items 32-47   | wave 2 | wave 2 | wave 3 | wave 3 |
//     items 48-63   | wave 2 | wave 2 | wave 3 | wave 3 |
//                   +--------+--------+--------+--------+
//
// Defines: those of work.cuh; X and X_ALIGNED, as in gemv.cuh; BLOCK_TILES; BLOCK_ITEMS; and NAME, which
// tells its uses apart in a profile.
#include "mma.cuh"
#include "weight_fragment.cuh"
#include "work.cuh"

HOST_STRUCT(GemmArgs);

constexpr int THREADS = BLOCK_TILES * WARP_SIZE;
constexpr int WAVES = THREADS / WAVE_SIZE;

// A wave has WAVE_STRIPS by WAVE_TILES accumulators. A strip is 16 items.
constexpr int WAVE_TILES = 2;
constexpr int WAVE_FEATURES = WAVE_TILES * MMA_DIM;
constexpr int WAVES_ACROSS = BLOCK_TILES / WAVE_TILES;
constexpr int WAVES_DOWN = WAVES / WAVES_ACROSS;
constexpr int WAVE_STRIPS = BLOCK_ITEMS / MMA_DIM / WAVES_DOWN;

// The block copies a chunk of its inputs in passes, in each of which a thread moves one vector.
constexpr int VECTORS_PER_ITEM = TILE_COLS / VECTOR_ELEMENTS;
constexpr int ITEMS_PER_PASS = THREADS / VECTORS_PER_ITEM;
constexpr int PASSES = BLOCK_ITEMS / ITEMS_PER_PASS;

// The neighbouring features that one lane takes through the epilogue.
constexpr int LANE_FEATURES = 4;

// The block's LDS. Once the last chunk is done, the results take the place of the weights.
//
//                      64 bf16         8                       32 f32        4
//               +------------------+-----+               +---------------+-----+
//     weights   | 16 rows a tile   | pad |     results   | 16 rows a wave| pad |
//               +------------------+-----+               +---------------+-----+
//     inputs    | a row an item    | pad |
//               +------------------+-----+
struct alignas(16) Lds {
    union {
        bf16 weights[BLOCK_TILES * TILE_ROWS][TILE_COLS + LDS_PADDING];
        float results[WAVES][MMA_DIM][WAVE_FEATURES + LANE_FEATURES];
    };
    bf16 inputs[BLOCK_ITEMS][TILE_COLS + LDS_PADDING];
};

// Where this wave's accumulators start, among the block's features and items.
DEVICE int wave_first_feature() {
    return wave_id() % WAVES_ACROSS * WAVE_FEATURES;
}

DEVICE int wave_first_item() {
    return wave_id() / WAVES_ACROSS * WAVE_STRIPS * MMA_DIM;
}

// The item, and the first column within a chunk, of the vector that this thread copies in a pass.
DEVICE int copied_item(int pass) {
    return pass * ITEMS_PER_PASS + int(threadIdx.x / VECTORS_PER_ITEM);
}

DEVICE int copied_col() {
    return threadIdx.x % VECTORS_PER_ITEM * VECTOR_ELEMENTS;
}

// The part of a batch that the block is working on.
struct BlockItems {
    int first;
    int batch_end;
    int matrix;

    DEVICE bool has(int index) const {
        return first + index < batch_end;
    }

    // An index past the end repeats the last item, whose results are not stored again.
    DEVICE int item(const GemmArgs& args, int index) const {
        return args.work.item(min(first + index, batch_end - 1));
    }
};

// Eight elements of an input, as bf16. Those past its end are zeros.
DEVICE Bf16x8 load_input_vector(const X* input, int first_col, int cols) {
    if (X_ALIGNED && sizeof(X) == sizeof(bf16)) return *(const Bf16x8*)(input + first_col);
    const auto element = [&](int col) { return col < cols ? widen(input[col]) : 0.0f; };
    Bf16x8 vector;
#pragma unroll
    for (int i = 0; i < VECTOR_WORDS; i++) {
        vector.at[i] = pack_bf16x2(element(first_col + 2 * i), element(first_col + 2 * i + 1));
    }
    return vector;
}

// Carries this thread's part of each chunk from global memory, through registers, to LDS.
struct ChunkLoader {
    int tile_row;
    const X* inputs[PASSES];
    WeightFragment weights;
    Bf16x8 vectors[PASSES];

    DEVICE ChunkLoader(const GemmArgs& args, const BlockItems& items) {
        // A warp past the matrix's edge repeats its last row of tiles, whose results are not stored again.
        const int tile_rows = args.w.tile_rows();
        tile_row = items.matrix * tile_rows + min(int(blockIdx.x) * BLOCK_TILES + warp_id(), tile_rows - 1);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            inputs[pass] = args.slots.input(args.x, items.item(args, copied_item(pass)));
        }
    }

    DEVICE void load(const GemmArgs& args, int chunk) {
        weights.load(args.w.tile(tile_row, chunk), lane_id());
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            vectors[pass] = load_input_vector(inputs[pass], chunk * TILE_COLS + copied_col(), args.cols);
        }
    }

    DEVICE void store(Lds& lds) {
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            const int row = warp_id() * TILE_ROWS + pair_row(lane_id(), pair);
            *(u32*)&lds.weights[row][pair_col(lane_id(), pair)] = weights.bf16x2(pair);
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            *(Bf16x8*)&lds.inputs[copied_item(pass)][copied_col()] = vectors[pass];
        }
    }
};

// Adds the chunk that is in LDS to this wave's accumulators.
DEVICE void multiply_chunk(const Lds& lds, Accumulator (&accumulators)[WAVE_STRIPS][WAVE_TILES]) {
#pragma unroll 2
    for (int k = 0; k < TILE_COLS; k += MMA_DIM) {
        Operand weights[WAVE_TILES];
#pragma unroll
        for (int tile = 0; tile < WAVE_TILES; tile++) {
            weights[tile] = load_operand(&lds.weights[wave_first_feature() + tile * MMA_DIM + mma_lane()][k]);
        }
#pragma unroll
        for (int strip = 0; strip < WAVE_STRIPS; strip++) {
            const Operand inputs =
                load_operand(&lds.inputs[wave_first_item() + strip * MMA_DIM + mma_lane()][k]);
#pragma unroll
            for (int tile = 0; tile < WAVE_TILES; tile++) {
                accumulators[strip][tile] = mma(inputs, weights[tile], accumulators[strip][tile]);
            }
        }
    }
}

// Takes one of this wave's strips through the epilogue. An accumulator gives a lane one feature of several
// items, so the sums go through LDS, and come back as neighbouring features of one item. The whole block
// calls this.
DEVICE void store_strip(const GemmArgs& args, const BlockItems& items, Lds& lds, int strip,
                        const Accumulator (&accumulators)[WAVE_TILES]) {
    auto& results = lds.results[wave_id()];
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < WAVE_TILES; tile++) {
#pragma unroll
        for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
            results[accumulator_row(i)][tile * MMA_DIM + mma_lane()] = accumulators[tile][i];
        }
    }
    __syncthreads();

    typedef Pack<float, LANE_FEATURES> LaneSums;
#pragma unroll 1
    for (int at = LANE_FEATURES * wave_lane(); at < MMA_DIM * WAVE_FEATURES;
         at += LANE_FEATURES * WAVE_SIZE) {
        const int row = at / WAVE_FEATURES;
        const int col = at % WAVE_FEATURES;
        const int index = wave_first_item() + strip * MMA_DIM + row;
        const int item = items.item(args, index);
        const int feature = blockIdx.x * BLOCK_TILES * TILE_ROWS + wave_first_feature() + col;
        LaneSums sums = *(const LaneSums*)&results[row][col];
        const bool exists = items.has(index) && feature < args.w.rows;

        OutputFragment<LANE_FEATURES> output;
        output.load(args.epilogue, {args.slots.row(item), args.slots.slot(item), items.matrix,
                                    args.first_feature + feature, exists});
        output.store(args.epilogue, sums.at, 1.0f);
    }
}

KERNEL(THREADS) NAME(GemmArgs args) {
    __shared__ Lds lds;
    const int end = args.work.count();
    for (int first = blockIdx.y * BLOCK_ITEMS; first < end; first += gridDim.y * BLOCK_ITEMS) {
        const BlockItems items = {first, end, args.work.matrix(args.slots, first)};
        ChunkLoader loader(args, items);
        Accumulator accumulators[WAVE_STRIPS][WAVE_TILES] = {};

        loader.load(args, 0);
        for (int chunk = 0; chunk < args.w.chunks; chunk++) {
            __syncthreads();
            loader.store(lds);
            __syncthreads();
            if (chunk + 1 < args.w.chunks) loader.load(args, chunk + 1);
            multiply_chunk(lds, accumulators);
        }
#pragma unroll
        for (int strip = 0; strip < WAVE_STRIPS; strip++)
            store_strip(args, items, lds, strip, accumulators[strip]);
    }
}
