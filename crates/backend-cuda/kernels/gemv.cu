// The megakernel's matmul phase, for up to 8 input rows.
//
// The work is divided into passes, which the blocks take in turn. A pass multiplies PASS_TILES rows of tiles
// of one matrix by the whole input, one stage of the ring at a time. Within a block the consumer warps split
// K: they take a stage's chunks (columns of tiles) in turn, and add up their sums at the end of the pass.
//
// One stage, with two rows of tiles and two chunks for each of eight warps:
//
//   taken by warp   0   1   2   3   4   5   6   7   0   1   2   3   4   5   6   7
//                 +---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+
//   weights       |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |  TILE_BYTES each
//                 +---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+
//                 |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |
//                 +===+===+===+===+===+===+===+===+===+===+===+===+===+===+===+===+-----+
//   input row 0   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   | pad |  CHUNK_BYTES each
//   input row 1   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   | pad |
//                 +---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+-----+
//
// The order of a row's sums doesn't depend on the other rows, so steps of 1 to 8 rows are bit-identical.
//
// Defines: those of matmul.cuh; MAX_ROWS; PASS_TILES; WARP_CHUNKS, the chunks that each warp takes from a
// stage.
#include "gemv_tile.cuh"
#include "matmul.cuh"

static_assert(MAX_ROWS <= MMA_N, "the input rows are the columns of one B fragment");

constexpr int PASS_FEATURES = PASS_TILES * TILE_ROWS;
constexpr int STAGE_CHUNKS = CONSUMER_WARPS * WARP_CHUNKS;
constexpr int WEIGHT_PITCH = STAGE_CHUNKS * TILE_BYTES;
constexpr int STAGE_WEIGHT_BYTES = PASS_TILES * WEIGHT_PITCH;
// The padding puts the rows that one `ldmatrix` reads in different banks.
constexpr int INPUT_PITCH = STAGE_CHUNKS * CHUNK_BYTES + LDMATRIX_ROW_BYTES;

// The matmul, and how it is divided into passes. An item is a pair of a row and a slot. A single matrix meets
// all the rows in each pass, but in a stack each item has passes of its own.
struct GemvArgs {
    HOST_FIELDS(GemvArgs);

    DEVICE int items_per_pass() const {
        return STACK == ONE_MATRIX ? rows : 1;
    }
    DEVICE int passes_per_matrix() const {
        return ceil_div(w.rows, PASS_FEATURES);
    }
    DEVICE int passes() const {
        return passes_per_matrix() * (STACK == ONE_MATRIX ? 1 : rows * slots.count);
    }
    DEVICE int first_item(int pass) const {
        return STACK == ONE_MATRIX ? 0 : pass / passes_per_matrix();
    }
    DEVICE int first_tile_row(int pass) const {
        return (pass - first_item(pass) * passes_per_matrix()) * PASS_TILES;
    }
};

// Calls `fill(first_chunk, chunk_count)` for each stage of one pass, as soon as that stage is empty.
template <class Fill>
DEVICE void produce_pass(int chunks, Pipeline& pipeline, Fill fill) {
#pragma unroll 1
    for (int first = 0; first < chunks; first += STAGE_CHUNKS) {
        pipeline.ring.wait_empty(pipeline.cursor);
        fill(first, min(STAGE_CHUNKS, chunks - first));
        pipeline.advance();
    }
}

typedef float PassSums[PASS_TILES][C_REGISTERS];

// Multiplies COUNT of this warp's chunks, from the addresses of the first.
template <int COUNT>
DEVICE void multiply_chunks(const u8* first_tile, const u8* first_input, int lane, PassSums& sums) {
    const auto tile_at = [&](int chunk, int row) {
        return first_tile + row * WEIGHT_PITCH + chunk * CONSUMER_WARPS * TILE_BYTES;
    };
    const auto input_at = [&](int chunk) { return first_input + chunk * CONSUMER_WARPS * CHUNK_BYTES; };
    multiply_tiles<COUNT>(tile_at, input_at, lane, sums);
}

// Computes this warp's share of one pass.
DEVICE void consume_pass(const GemvArgs& args, Pipeline& pipeline, PassSums& sums) {
    // Chunks that advance together add their groups in turn. The order of the sums must not depend on
    // WARP_CHUNKS, so they do that only if a chunk is one group.
    constexpr int TOGETHER = GROUPS == 1 ? WARP_CHUNKS : 1;
    const int lane = lane_id();
    const int warp = warp_id();
    const int chunks = args.w.chunks;
    // The columns of B that have no input row repeat the last one.
    const int input_row = min(lane % LDMATRIX_ROWS, args.items_per_pass() - 1);
    const int input_offset = STAGE_WEIGHT_BYTES + input_row * INPUT_PITCH + warp * CHUNK_BYTES +
                             lane / LDMATRIX_ROWS * LDMATRIX_ROW_BYTES;

#pragma unroll 1
    for (int first = 0; first < chunks; first += STAGE_CHUNKS) {
        const u8* tiles = pipeline.stage() + warp * TILE_BYTES;
        pipeline.ring.wait_full(pipeline.cursor);
        const u8* inputs = pipeline.stage() + input_offset;
        const bool is_whole_stage = first + STAGE_CHUNKS <= chunks;
        if (is_whole_stage) {
#pragma unroll
            for (int chunk = 0; chunk < STAGE_CHUNKS; chunk += TOGETHER * CONSUMER_WARPS) {
                multiply_chunks<TOGETHER>(tiles + chunk * TILE_BYTES, inputs + chunk * CHUNK_BYTES, lane,
                                          sums);
            }
        } else {
#pragma unroll 1
            for (int chunk = 0; first + chunk + warp < chunks; chunk += CONSUMER_WARPS) {
                multiply_chunks<1>(tiles + chunk * TILE_BYTES, inputs + chunk * CHUNK_BYTES, lane, sums);
            }
        }
        pipeline.ring.release(pipeline.cursor.stage);
        pipeline.advance();
    }
}

// The launch has room only for the partial sums of the rows that exist.
struct SharedMemory {
    float rescales[MAX_ROWS];
    float partial_sums[MAX_ROWS][CONSUMER_WARPS][PASS_FEATURES];
};

DEVICE void store_partial_sums(const GemvArgs& args, const PassSums& sums, SharedMemory& memory) {
#pragma unroll
    for (int tile = 0; tile < PASS_TILES; tile++) {
#pragma unroll
        for (int i = 0; i < C_REGISTERS; i++) {
            const int row = c_column(lane_id(), i);
            const int feature = tile * TILE_ROWS + fragment_row(lane_id(), c_half(i));
            const float sum = normalized_sum(sums[tile][i], c_half(i));
            if (row < args.items_per_pass()) memory.partial_sums[row][warp_id()][feature] = sum;
        }
    }
}

// The epilogue of one pass. Its outputs are numbered row by row, and the threads take them in turn.
struct PassEpilogue {
    static constexpr int THREAD_OUTPUTS = ceil_div(MAX_ROWS * PASS_FEATURES, CONSUMER_THREADS);

    int output_count;
    OutputFragment<1> outputs[THREAD_OUTPUTS];

    // Loads the bias and the residual, whose latency the pass then hides.
    DEVICE void load(const GemvArgs& args, int pass) {
        const Slots& slots = args.slots;
        for_each_output([&](int i, int output) {
            const int item = args.first_item(pass) + row_of(output);
            const int feature = args.first_tile_row(pass) * TILE_ROWS + output % PASS_FEATURES;
            const bool exists = output < output_count;
            outputs[i].load(args.epilogue,
                            {slots.row(item), slots.slot(item), slots.matrix(item), feature, exists});
        });
    }

    // Adds up the warps' partial sums, and stores the results.
    DEVICE void store(const GemvArgs& args, const SharedMemory& memory) const {
        for_each_output([&](int i, int output) {
            float sum[1] = {};
#pragma unroll
            for (int warp = 0; warp < CONSUMER_WARPS; warp++) {
                sum[0] += memory.partial_sums[row_of(output)][warp][output % PASS_FEATURES];
            }
            outputs[i].store(args.epilogue, sum, RESCALE ? memory.rescales[outputs[i].place.row] : 1.0f);
        });
    }

private:
    DEVICE int row_of(int output) const {
        return min(output, output_count - 1) / PASS_FEATURES;
    }

    // The epilogue shuffles between lanes, so a warp takes part as a whole, even past the last output.
    template <class Visit>
    DEVICE void for_each_output(Visit visit) const {
#pragma unroll
        for (int i = 0; i < THREAD_OUTPUTS && i * CONSUMER_THREADS + warp_id() * WARP_SIZE < output_count;
             i++) {
            visit(i, i * CONSUMER_THREADS + (int)threadIdx.x);
        }
    }
};

struct Phase : BasePhase {
    // The router chooses the experts.
    static constexpr bool DYNAMIC_WEIGHTS = STACK == PER_EXPERT;

    DEVICE static void produce_weights(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const GemvArgs& args = args_of<GemvArgs>(descriptor);
        const TiledMatrix w = args.w;
        for (int pass = blockIdx.x; pass < args.passes(); pass += gridDim.x) {
            const int matrix = args.slots.matrix(args.first_item(pass));
            const u8* tiles = w.tile(matrix * w.tile_rows() + args.first_tile_row(pass), 0);
            const int tile_rows = min(PASS_TILES, w.tile_rows() - args.first_tile_row(pass));
            produce_pass(w.chunks, pipeline, [&](int first_chunk, int chunk_count) {
                pipeline.throttle_weights();
                RowCopy copy;
                copy.to = pipeline.stage();
                copy.to_pitch = WEIGHT_PITCH;
                copy.from = tiles + first_chunk * TILE_BYTES;
                copy.from_pitch = w.chunks * TILE_BYTES;
                copy.rows = tile_rows;
                copy.row_bytes = chunk_count * TILE_BYTES;
                pipeline.ring.fill(WEIGHTS, pipeline.cursor.stage, copy);
            });
        }
    }

    DEVICE static void produce_inputs(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const GemvArgs& args = args_of<GemvArgs>(descriptor);
        const int rows = args.items_per_pass();
        const int row_pitch = args.x.stride * sizeof(bf16);
        for (int pass = blockIdx.x; pass < args.passes(); pass += gridDim.x) {
            const bf16* input = args.slots.input(args.x, args.first_item(pass));
            produce_pass(args.w.chunks, pipeline, [&](int first_chunk, int chunk_count) {
                RowCopy copy;
                copy.to = pipeline.stage() + STAGE_WEIGHT_BYTES;
                copy.to_pitch = INPUT_PITCH;
                copy.from = input + first_chunk * TILE_COLS;
                copy.from_pitch = row_pitch;
                copy.rows = rows;
                copy.row_bytes = chunk_count * CHUNK_BYTES;
                pipeline.ring.fill(INPUTS, pipeline.cursor.stage, copy);
            });
        }
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        DYNAMIC_SHARED(shared);
        SharedMemory& memory = *(SharedMemory*)shared;
        const GemvArgs& args = args_of<GemvArgs>(descriptor);
        const int output_count = args.items_per_pass() * PASS_FEATURES;
        wait_for_phase_start();

        // The last warps compute a row's rescale each, since the first have epilogues to load.
        const int own_row = CONSUMER_WARPS - 1 - warp_id();
        if (RESCALE && own_row < args.rows && blockIdx.x < args.passes()) {
            memory.rescales[own_row] = args.epilogue.rescale(own_row);
        }

        for (int pass = blockIdx.x; pass < args.passes(); pass += gridDim.x) {
            PassEpilogue epilogue;
            epilogue.output_count = output_count;
            epilogue.load(args, pass);

            PassSums sums = {};
            consume_pass(args, pipeline, sums);

            // Other warps may still be reading the partial sums of the previous pass.
            if (pass != blockIdx.x) sync_first_threads(CONSUMER_THREADS);
            store_partial_sums(args, sums, memory);
            sync_first_threads(CONSUMER_THREADS);
            epilogue.store(args, memory);
        }
    }
};
