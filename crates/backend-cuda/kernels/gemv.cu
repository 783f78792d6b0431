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
// Defines: those of adapters.cuh; MAX_ROWS; PASS_TILES; WARP_CHUNKS, the chunks that each warp takes from a
// stage.
#include "adapters.cuh"
#include "gemv_spread.cuh"

static_assert(MAX_ROWS == 2, "gemv_spread.cuh has columns for two rows");
// Two warps that have a twin each add their sums first, since skinny_gemm.cu gives both twins to one block.
constexpr bool SPLITS_TWINS = TWO_LEVELS && WARP_CHUNKS == 1;
static_assert(!TWO_LEVELS || SPLITS_TWINS || WARP_CHUNKS % 2 == 0);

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

    DEVICE int first_pass() const {
        return blockIdx.x - first_block;
    }
};

// Calls `visit(pass, first_chunk, chunk_count)` for each stage that this block uses.
template <class Visit>
DEVICE void for_each_stage(const GemvArgs& args, Visit visit) {
    const int passes = args.passes(), chunks = args.w.chunks;
    for (int pass = args.first_pass(); pass < passes; pass += args.blocks) {
#pragma unroll 1
        for (int first = 0; first < chunks; first += STAGE_CHUNKS) {
            visit(pass, first, min(STAGE_CHUNKS, chunks - first));
        }
    }
}

// Only the first part of each is used, since a lane has one group.
typedef PartSums PassSums[PASS_TILES];

// Multiplies COUNT of a stage's chunks, from `first`.
template <int COUNT>
DEVICE void multiply_chunks(const u8* tiles, const u8* inputs, int first, int lane, PassSums& sums) {
    const auto tile_at = [&](int chunk, int row) {
        return Tile::in_run(tiles + row * WEIGHT_PITCH, first + chunk);
    };
    const auto input_at = [&](int chunk) { return inputs + (first + chunk) * CHUNK_BYTES; };
    if constexpr (SUM_PARTS > 1) {
        multiply_spread<COUNT>(tile_at, input_at, lane, sums);
    } else {
        multiply_run<COUNT>(tile_at, input_at, lane, sums);
    }
}

// Computes this warp's share of one pass.
DEVICE void consume_pass(const GemvArgs& args, Pipeline& pipeline, PassSums& sums) {
    const int lane = lane_id();
    const int own_chunk = warp_id() * WARP_CHUNKS;
    const int chunks = args.w.chunks;
    // The columns of B that have no input row repeat the last one.
    const int input_row = min(input_row_of(lane % LDMATRIX_ROWS), args.rows - 1);
    const int input_offset =
        STAGE_WEIGHT_BYTES + input_row * INPUT_PITCH + lane / LDMATRIX_ROWS * LDMATRIX_ROW_BYTES;

#pragma unroll 1
    for (int first = 0; first < chunks; first += STAGE_CHUNKS) {
        const u8* tiles = pipeline.stage();
        pipeline.ring.wait_full(pipeline.cursor);
        const u8* inputs = pipeline.stage() + input_offset;
        const int chunks_left = chunks - first - own_chunk;
        if (chunks_left >= WARP_CHUNKS) {
            multiply_chunks<WARP_CHUNKS>(tiles, inputs, own_chunk, lane, sums);
        } else {
#pragma unroll 1
            for (int chunk = 0; chunk < chunks_left; chunk++) {
                multiply_chunks<1>(tiles, inputs, own_chunk + chunk, lane, sums);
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
        for (int i = 0; i < C_REGISTERS; i += USED_SUMS_STRIDE) {
            const int column = c_column(lane_id(), i), row = input_row_of(column);
            const int feature = tile * TILE_ROWS + fragment_row(lane_id(), c_half(i));
            const float sum = normalized_sum(join_lanes(sums[tile][0][i]), c_half(i));
            if (row < args.rows && group_of(column) == 0) memory.partial_sums[row][warp_id()][feature] = sum;
        }
    }
}

// The epilogue of one pass. Its outputs are numbered row by row, and a thread takes one.
struct PassEpilogue {
    static_assert(MAX_ROWS * PASS_FEATURES <= CONSUMER_THREADS);

    const GemvArgs& args;
    OutputFragment<1> output;

    // Loads the bias and the residual, whose latency the pass then hides.
    DEVICE PassEpilogue(const GemvArgs& args, int pass) : args(args) {
        if (!warp_takes_part()) return;
        const int row = threadIdx.x / PASS_FEATURES;
        const int feature = pass * PASS_FEATURES + threadIdx.x % PASS_FEATURES;
        output.load(args.epilogue, {min(row, args.rows - 1), 0, 0, feature, row < args.rows});
        args.adapters.prefetch<1>(args.epilogue, output.place);
    }

    // Adds up the warps' partial sums, and stores the results.
    DEVICE void store(const SharedMemory& memory, ForwardedCopy copy) const {
        if (!warp_takes_part()) return;
        const auto part_of = [&](int warp) {
            return memory.partial_sums[output.place.row][warp][threadIdx.x % PASS_FEATURES];
        };
        float sum[1] = {};
#pragma unroll
        for (int warp = 0; warp < CONSUMER_WARPS; warp += SPLITS_TWINS ? 2 : 1) {
            sum[0] += SPLITS_TWINS ? part_of(warp) + part_of(warp + 1) : part_of(warp);
        }
        args.adapters.expand(args.epilogue, output.place, sum);
        output.store(args.epilogue, sum, RESCALE ? memory.rescales[output.place.row] : 1.0f);
        output.visit_next_input(args.epilogue, sum, [&](void* at, auto values) { copy.send(at, values); });
    }

private:
    // The epilogue shuffles between lanes, so a warp takes part as a whole, even past the last output.
    DEVICE bool warp_takes_part() const {
        return warp_id() * WARP_SIZE < args.rows * PASS_FEATURES;
    }
};

// The stages at the start of this block's first pass whose inputs are forwarded.
DEVICE int forwarded_stages(const PhaseDescriptor& descriptor, const GemvArgs& args,
                            const Pipeline& pipeline) {
    return pipeline.forwarded_stages(descriptor, ceil_div(args.w.chunks, STAGE_CHUNKS));
}

DEVICE void receive_inputs(const PhaseDescriptor& descriptor, const GemvArgs& args,
                           const Pipeline& pipeline) {
    if (warp_id() >= forwarded_stages(descriptor, args, pipeline)) return;
    const int first_chunk = warp_id() * STAGE_CHUNKS;
    const int bytes = min(STAGE_CHUNKS, args.w.chunks - first_chunk) * CHUNK_BYTES;
    const auto piece_at = [&](int row) { return args.x[row] + first_chunk * TILE_COLS; };
    pipeline.fill_forwarded_stage([&](u8* stage) {
        descriptor.input.receive<MAX_ROWS, STAGE_CHUNKS * CHUNK_BYTES>(
            stage + STAGE_WEIGHT_BYTES, INPUT_PITCH, piece_at, args.rows, bytes);
    });
}

// The last warps compute a row's rescale each, since the first have epilogues to load.
DEVICE void find_rescales(const GemvArgs& args, SharedMemory& memory) {
    const int row = CONSUMER_WARPS - 1 - warp_id();
    if (RESCALE && row < args.rows) memory.rescales[row] = args.epilogue.rescale(row);
}

struct Phase : BasePhase {
    DEVICE static void produce_weights(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const GemvArgs args = args_of<GemvArgs>(descriptor);
        const TiledMatrix w = args.w;
        for_each_stage(args, [&](int pass, int first_chunk, int chunk_count) {
            RowCopy<WEIGHT_PITCH> copy;
            copy.to_pitch = WEIGHT_PITCH;
            copy.from = w.run(pass * PASS_TILES, first_chunk);
            copy.from_pitch = w.chunks * TILE_BYTES;
            copy.rows = min(PASS_TILES, w.tile_rows() - pass * PASS_TILES);
            copy.row_bytes = chunk_count * TILE_BYTES;
            pipeline.push_weights(copy, args.stages_in_flight);
        });
    }

    template <class Start>
    DEVICE static void produce_inputs(const PhaseDescriptor& descriptor, Pipeline& pipeline, Start start) {
        const GemvArgs args = args_of<GemvArgs>(descriptor);
        int stages_to_skip = forwarded_stages(descriptor, args, pipeline);
        for_each_stage(args, [&](int, int first_chunk, int chunk_count) {
            if (stages_to_skip-- > 0) return pipeline.advance();
            RowCopy<STAGE_CHUNKS * CHUNK_BYTES> copy;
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
        PhaseStart start;
        if (args.first_pass() >= args.passes()) return start.wait();

        const auto wait_and_find_rescales = [&] {
            start.wait();
            find_rescales(args, memory);
        };
        descriptor.input.exists() ? receive_inputs(descriptor, args, pipeline) : wait_and_find_rescales();
        for (int pass = args.first_pass(); pass < args.passes(); pass += args.blocks) {
            const PassEpilogue epilogue(args, pass);
            PassSums sums = {};
            consume_pass(args, pipeline, sums);

            // Other warps may still be reading the partial sums of the previous pass.
            if (pass != args.first_pass()) sync_first_threads(CONSUMER_THREADS);
            store_partial_sums(args, sums, memory);
            if (!start.has_passed) wait_and_find_rescales();
            sync_first_threads(CONSUMER_THREADS);
            epilogue.store(memory, descriptor.output);
        }
    }
};
