// The megakernel's matmul phase for one matrix and very few input rows.
//
// The work is divided into passes, which the blocks take in turn. A pass multiplies PASS_TILES rows of tiles
// of one matrix by the whole input, one stage of the ring at a time. Within a block the consumer warps split
// K: each takes a run of a stage's chunks (columns of tiles), and they add up their sums at the end of the
// pass.
//
// One stage, with two rows of tiles and two chunks for each of eight warps:
//
//   taken by warp   0   0   1   1   2   2   3   3   4   4   5   5   6   6   7   7
//                 +---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+
//   weights       |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |  TILE_BYTES each
//                 +---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+
//                 |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |
//                 +===+===+===+===+===+===+===+===+===+===+===+===+===+===+===+===+-----+
//   input row 0   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   | pad |  CHUNK_BYTES each
//   input row 1   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   |   | pad |
//                 +---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+---+-----+
//
// The order of a row's sums doesn't depend on the other rows, and skinny_gemm.cu has the same order.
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

// The matmul, and how it is divided into passes.
struct GemvArgs {
    HOST_FIELDS(GemvArgs);

    DEVICE int passes() const {
        return ceil_div(w.rows, PASS_FEATURES);
    }
};

// Calls `visit(pass, first_chunk, chunk_count)` for each stage that this block uses.
template <class Visit>
DEVICE void for_each_stage(const GemvArgs& args, Visit visit) {
    const int passes = args.passes(), chunks = args.w.chunks;
    for (int pass = blockIdx.x; pass < passes; pass += gridDim.x) {
#pragma unroll 1
        for (int first = 0; first < chunks; first += STAGE_CHUNKS) {
            visit(pass, first, min(STAGE_CHUNKS, chunks - first));
        }
    }
}

typedef float PassSums[PASS_TILES][C_REGISTERS];

// Multiplies COUNT neighbouring chunks, from the addresses of the first.
template <int COUNT>
DEVICE void multiply_chunks(const u8* first_tile, const u8* first_input, int lane, PassSums& sums) {
    const auto tile_at = [&](int chunk, int row) {
        return first_tile + row * WEIGHT_PITCH + chunk * TILE_BYTES;
    };
    const auto input_at = [&](int chunk) { return first_input + chunk * CHUNK_BYTES; };
    multiply_run<COUNT>(tile_at, input_at, lane, sums);
}

// Computes this warp's share of one pass.
DEVICE void consume_pass(const GemvArgs& args, Pipeline& pipeline, PassSums& sums) {
    const int lane = lane_id();
    const int own_chunk = warp_id() * WARP_CHUNKS;
    const int chunks = args.w.chunks;
    // The columns of B that have no input row repeat the last one.
    const int input_row = min(lane % LDMATRIX_ROWS, args.rows - 1);
    const int input_offset = STAGE_WEIGHT_BYTES + input_row * INPUT_PITCH + own_chunk * CHUNK_BYTES +
                             lane / LDMATRIX_ROWS * LDMATRIX_ROW_BYTES;

#pragma unroll 1
    for (int first = 0; first < chunks; first += STAGE_CHUNKS) {
        const u8* tiles = pipeline.stage() + own_chunk * TILE_BYTES;
        pipeline.ring.wait_full(pipeline.cursor);
        const u8* inputs = pipeline.stage() + input_offset;
        const int chunks_left = chunks - first - own_chunk;
        if (chunks_left >= WARP_CHUNKS) {
            multiply_chunks<WARP_CHUNKS>(tiles, inputs, lane, sums);
        } else {
#pragma unroll 1
            for (int chunk = 0; chunk < chunks_left; chunk++) {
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
            if (row < args.rows) memory.partial_sums[row][warp_id()][feature] = sum;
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
        for_each_output([&](int i, int output) {
            const int feature = pass * PASS_FEATURES + output % PASS_FEATURES;
            outputs[i].load(args.epilogue, {row_of(output), 0, 0, feature, output < output_count});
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
    DEVICE static void produce_weights(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const GemvArgs args = args_of<GemvArgs>(descriptor);
        const TiledMatrix w = args.w;
        for_each_stage(args, [&](int pass, int first_chunk, int chunk_count) {
            RowCopy copy;
            copy.to_pitch = WEIGHT_PITCH;
            copy.from = w.tile(pass * PASS_TILES, first_chunk);
            copy.from_pitch = w.chunks * TILE_BYTES;
            copy.rows = min(PASS_TILES, w.tile_rows() - pass * PASS_TILES);
            copy.row_bytes = chunk_count * TILE_BYTES;
            pipeline.push_weights(copy, args.stages_in_flight);
        });
    }

    template <class Start>
    DEVICE static void produce_inputs(const PhaseDescriptor& descriptor, Pipeline& pipeline, Start start) {
        const GemvArgs args = args_of<GemvArgs>(descriptor);
        for_each_stage(args, [&](int, int first_chunk, int chunk_count) {
            RowCopy copy;
            copy.to = pipeline.stage() + STAGE_WEIGHT_BYTES;
            copy.to_pitch = INPUT_PITCH;
            copy.from = args.x[0] + first_chunk * TILE_COLS;
            copy.from_pitch = args.x.stride * sizeof(bf16);
            copy.rows = args.rows;
            copy.row_bytes = chunk_count * CHUNK_BYTES;
            start();
            pipeline.ring.wait_empty(pipeline.cursor);
            pipeline.ring.fill(INPUTS, pipeline.cursor.stage, copy);
            pipeline.advance();
        });
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        DYNAMIC_SHARED(shared);
        SharedMemory& memory = *(SharedMemory*)shared;
        const GemvArgs args = args_of<GemvArgs>(descriptor);
        const int output_count = args.rows * PASS_FEATURES;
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
