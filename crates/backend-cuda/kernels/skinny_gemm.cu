// The megakernel's matmul phase for up to 16 rows, and for stacks of matrices.
//
// In gemv.cu the warps split K, so every block reads the whole input for each short band of the matrix. With
// several rows that is more bytes than the weights are. Here the warps split a tall band and share its
// inputs. A matrix with too few bands for the GPU has K split among the blocks, as skinny_jobs.cuh shows.
//
// One stage of the ring is one run of a job. With two rows of tiles for each warp, and runs of two chunks:
//
//                 +---+---+
//   warp 0        |   |   |         TILE_BYTES each
//                 |   |   |
//                 +---+---+
//   warp 1        |   |   |
//    ...          |   |   |
//                 +===+===+-----+
//   item 0        |   |   | pad |   CHUNK_BYTES each
//   item 1        |   |   | pad |
//                 +---+---+-----+
//
// With up to 8 items in a group and as many slices as gemv.cu has warps, the sums are bit-identical to its.
// Where its runs would be too short to copy quickly, a slice here has those of several neighbouring warps,
// side by side. These strands are summed apart.
//
// Defines: those of skinny_epilogue.cuh; STRANDS.
#include "row_gather.cuh"
#include "skinny_epilogue.cuh"

constexpr int GROUP_ITEMS = ITEM_FRAGMENTS * MMA_N;
// The most items that a group really has.
constexpr int INPUT_ROWS = ONE_ROW ? 1 : GROUP_ITEMS;
constexpr int WEIGHT_PITCH = STAGE_CHUNKS * TILE_BYTES;
// The padding puts the rows that one `ldmatrix` reads in different banks.
constexpr int INPUT_PITCH = STAGE_CHUNKS * CHUNK_BYTES + LDMATRIX_ROW_BYTES;
static_assert(GROUP_ITEMS <= WARP_SIZE, "a lane of the producer stands for each item");
// Twins that are two strands are added to each other first, as in gemv.cu.
constexpr bool SPLITS_TWINS = TWO_LEVELS && STRANDS == 2;
static_assert(STRANDS == 1 || LOCAL_SLICES > 1 || SPLITS_TWINS);
static_assert(!TWO_LEVELS || STAGE_CHUNKS % 2 == 0, "twins must stay together");

DEVICE int stage_weight_bytes(const Args& args) {
    return ceil_div(args.band_tiles, WARP_TILES) * WARP_TILES * WEIGHT_PITCH;
}

DEVICE bool warp_has_tiles(const Job& job) {
    return warp_id() * WARP_TILES < job.tile_rows;
}

// A warp's sums while it goes along K. Only with one fragment of items can they be in several parts.
struct RunningSums {
    PartSums parts[WARP_TILES];
    WarpSums whole;

    DEVICE void store(WarpSums& sums) const {
#pragma unroll
        for (int i = 0; i < WARP_FRAGMENTS * C_REGISTERS; i++) {
            ((float*)sums)[i] = ITEM_FRAGMENTS == 1
                                    ? join_parts(parts[i / C_REGISTERS % WARP_TILES], i % C_REGISTERS)
                                    : ((const float*)whole)[i];
        }
    }
};

// Multiplies COUNT of a stage's chunks, from `first`. `inputs` has this lane's `ldmatrix` row in each
// fragment.
template <int COUNT>
DEVICE void multiply_chunks(const u8* stage, int first, const int (&inputs)[ITEM_FRAGMENTS],
                            RunningSums& sums) {
    const u8* tiles = stage + warp_id() * WARP_TILES * WEIGHT_PITCH;
    const auto tile_at = [&](int chunk, int row) {
        return Tile::in_run(tiles + row * WEIGHT_PITCH, first + chunk);
    };
    const auto input_at = [&](int chunk, int n) { return stage + inputs[n] + (first + chunk) * CHUNK_BYTES; };
    if constexpr (ITEM_FRAGMENTS == 1) {
        multiply_run<COUNT>(tile_at, [&](int chunk) { return input_at(chunk, 0); }, lane_id(), sums.parts);
    } else {
#pragma unroll
        for (int chunk = 0; chunk < COUNT; chunk++) {
            multiply_dequantized([&](int row) { return tile_at(chunk, row); },
                                 [&](int n) { return input_at(chunk, n); }, sums.whole);
        }
    }
}

// Computes this warp's sums over one slice, with each strand's apart.
DEVICE void consume_slice(const Jobs& jobs, const Job& job, int slice, Pipeline& pipeline, WarpSums* sums) {
    constexpr int STRAND_CHUNKS = STAGE_CHUNKS / STRANDS;
    int input_offsets[ITEM_FRAGMENTS];
#pragma unroll
    for (int n = 0; n < ITEM_FRAGMENTS; n++) {
        // The columns of B that have no item repeat the last one.
        const int item = min(n * MMA_N + lane_id() % LDMATRIX_ROWS, job.items.count - 1);
        input_offsets[n] = stage_weight_bytes(jobs.args) + item * INPUT_PITCH +
                           lane_id() / LDMATRIX_ROWS * LDMATRIX_ROW_BYTES;
    }

    RunningSums running[STRANDS] = {};
    const bool has_tiles = warp_has_tiles(job);
    jobs.for_each_run(slice, [&](int, int chunk_count) {
        const u8* stage = pipeline.stage();
        pipeline.ring.wait_full(pipeline.cursor);
        if (has_tiles && chunk_count == STAGE_CHUNKS) {
#pragma unroll
            for (int strand = 0; strand < STRANDS; strand++) {
                multiply_chunks<STRAND_CHUNKS>(stage, strand * STRAND_CHUNKS, input_offsets, running[strand]);
            }
        } else if (has_tiles) {
#pragma unroll
            for (int strand = 0; strand < STRANDS; strand++) {
                const int first = strand * STRAND_CHUNKS, end = min(first + STRAND_CHUNKS, chunk_count);
#pragma unroll 1
                for (int chunk = first; chunk < end; chunk++) {
                    multiply_chunks<1>(stage, chunk, input_offsets, running[strand]);
                }
            }
        }
        pipeline.ring.release(pipeline.cursor.stage);
        pipeline.advance();
    });
#pragma unroll
    for (int strand = 0; strand < STRANDS; strand++) {
        running[strand].store(sums[strand]);
    }
}

DEVICE void consume_job(const Jobs& jobs, const Job& job, Pipeline& pipeline, WarpSums& sums) {
    if constexpr (LOCAL_SLICES * STRANDS == 1) return consume_slice(jobs, job, job.slice(), pipeline, &sums);
    jobs.for_each_slice(job, [&](int slice) {
        WarpSums strand_sums[STRANDS] = {};
        consume_slice(jobs, job, slice, pipeline, strand_sums);
#pragma unroll
        for (int strand = 0; strand < STRANDS; strand += SPLITS_TWINS ? 2 : 1) {
#pragma unroll
            for (int i = 0; i < WARP_FRAGMENTS * C_REGISTERS; i++) {
                const auto part_of = [&](int strand) { return ((const float*)strand_sums[strand])[i]; };
                ((float*)sums)[i] += SPLITS_TWINS ? part_of(strand) + part_of(strand + 1) : part_of(strand);
            }
        }
    });
}

// The stages at the start of a job whose inputs are forwarded.
DEVICE int forwarded_stages(const PhaseDescriptor& descriptor, const Jobs& jobs, const Job& job,
                            const Pipeline& pipeline) {
    if (!job.is_first_of_block()) return 0;
    return pipeline.forwarded_stages(descriptor, jobs.run_count(job.first_slice()));
}

// In each lane, the input of that item of the job.
DEVICE const bf16* own_input(const Jobs& jobs, const Job& job) {
    return jobs.args.slots.input(jobs.args.x, jobs.item(job, lane_id()));
}

DEVICE void receive_inputs(const PhaseDescriptor& descriptor, const Jobs& jobs, const Job& job,
                           const Pipeline& pipeline) {
    if (warp_id() >= forwarded_stages(descriptor, jobs, job, pipeline)) return;
    jobs.visit_run(job.first_slice(), warp_id(), [&](int first_chunk, int chunk_count) {
        const bf16* base = jobs.args.x.data;
        const int own_offset = own_input(jobs, job) - base + first_chunk * TILE_COLS;
        const auto piece_at = [&](int item) { return base + __shfl_sync(ALL_LANES, own_offset, item); };
        pipeline.fill_forwarded_stage([&](u8* stage) {
            descriptor.input.receive<INPUT_ROWS, STAGE_CHUNKS * CHUNK_BYTES>(
                stage + stage_weight_bytes(jobs.args), INPUT_PITCH, piece_at, job.items.count,
                chunk_count * CHUNK_BYTES);
        });
    });
}

DEVICE void fill_routing_table(const PhaseDescriptor& descriptor, const Args& args, u8* table) {
    handovers.table_free.wait(descriptor.parity);
    ExpertGroups(table, args.rows, args.slots).sort<GROUP_ITEMS>();
    handovers.table_filled.arrive();
    handovers.table_filled.wait(descriptor.parity);
}

struct Phase : BasePhase {
    static constexpr bool ROUTED = STACK == PER_EXPERT;

    DEVICE static void produce_weights(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const Args args = args_of<Args>(descriptor);
        const Jobs jobs(args, pipeline.routing_table);
        const TiledMatrix w = args.w;
        jobs.for_each([&](const Job& job) {
            const u8* tiles = w.run(job.items.matrix * MATRIX_TILE_ROWS + job.first_tile_row, 0);
            jobs.for_each_run(job, [&](int first_chunk, int chunk_count) {
                RowCopy<WEIGHT_PITCH> copy;
                copy.to_pitch = WEIGHT_PITCH;
                copy.from = tiles + first_chunk * TILE_BYTES;
                copy.from_pitch = w.chunks * TILE_BYTES;
                copy.rows = job.tile_rows;
                copy.row_bytes = chunk_count * TILE_BYTES;
                pipeline.push_weights(copy, jobs.args.stages_in_flight);
            });
        });
    }

    template <class Start>
    DEVICE static void produce_inputs(const PhaseDescriptor& descriptor, Pipeline& pipeline, Start start) {
        const Args args = args_of<Args>(descriptor);
        const Jobs jobs(args, pipeline.routing_table);
        const int weight_bytes = stage_weight_bytes(args);
        if (ROUTED && descriptor.routing != NEVER_ROUTES) {
            start();
            handovers.table_filled.wait(descriptor.parity);
        }
        jobs.for_each([&](const Job& job) {
            const RowGather<INPUT_ROWS, STAGE_CHUNKS * CHUNK_BYTES> gather(args.x.data, own_input(jobs, job),
                                                                           job.items.count);
            int stages_to_skip = forwarded_stages(descriptor, jobs, job, pipeline);
            start();
            jobs.for_each_run(job, [&](int first_chunk, int chunk_count) {
                if (stages_to_skip-- > 0) return pipeline.advance();
                pipeline.ring.wait_empty(pipeline.cursor);
                gather.start(pipeline.stage() + weight_bytes, INPUT_PITCH, first_chunk * CHUNK_BYTES,
                             chunk_count * CHUNK_BYTES);
                pipeline.ring.commit_copies(pipeline.cursor.stage);
                pipeline.advance();
            });
        });
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        DYNAMIC_SHARED(shared);
        SharedMemory& memory = *(SharedMemory*)shared;
        const Args args = args_of<Args>(descriptor);
        PhaseStart start;
        if (ROUTED && descriptor.routing != NEVER_ROUTES) {
            if (descriptor.routing == ROUTES_AFTER_BARRIER) start.wait();
            fill_routing_table(descriptor, args, pipeline.routing_table);
        }
        const bool is_forwarded = descriptor.input.exists();
        if (!is_forwarded) {
            start.wait();
            find_rescales(args, memory);
        }

        const Jobs jobs(args, pipeline.routing_table);
        jobs.for_each([&](const Job& job) {
            const WarpEpilogue epilogue = {jobs, job, memory};
            epilogue.prefetch_adapters();
            receive_inputs(descriptor, jobs, job, pipeline);
            WarpSums sums = {};
            consume_job(jobs, job, pipeline, sums);
            start.wait();
            if (K_SLICES > 1) epilogue.publish(sums);
            if (RESCALE && job.is_first_of_block()) {
                if (is_forwarded) find_rescales(args, memory);
                sync_first_threads(CONSUMER_THREADS);
            }
            epilogue.store(sums, descriptor.output);
        });
        start.wait();
    }
};
