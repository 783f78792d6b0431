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
//
// Defines: those of skinny_jobs.cuh; WARP_TILES; ITEM_FRAGMENTS, the B fragments that hold a group's items;
// MAX_ROWS; SHARED_BYTES, the shared memory that the launch has.
#include "row_gather.cuh"
#include "skinny_jobs.cuh"
#include "skinny_tile.cuh"

constexpr int GROUP_ITEMS = ITEM_FRAGMENTS * MMA_N;
constexpr int WEIGHT_PITCH = STAGE_CHUNKS * TILE_BYTES;
// The padding puts the rows that one `ldmatrix` reads in different banks.
constexpr int INPUT_PITCH = STAGE_CHUNKS * CHUNK_BYTES + LDMATRIX_ROW_BYTES;
static_assert(GROUP_ITEMS <= WARP_SIZE, "a lane of the producer stands for each item");

// A warp's sums are C fragments, each of one tile's features for 8 items.
constexpr int WARP_FRAGMENTS = ITEM_FRAGMENTS * WARP_TILES;
typedef float WarpSums[ITEM_FRAGMENTS][WARP_TILES][C_REGISTERS];

// The epilogue takes this many neighbouring features in each lane, so a quad has all of one item.
constexpr int LANE_FEATURES = TILE_ROWS / QUAD_LANES;

struct SharedMemory {
    // Where each warp transposes a fragment. The padding spreads its stores over the banks.
    float transposed[CONSUMER_WARPS][MMA_N][TILE_ROWS + LANE_FEATURES];
    float rescales[MAX_ROWS];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

DEVICE int stage_weight_bytes(const Args& args) {
    return ceil_div(args.band_tiles, WARP_TILES) * WARP_TILES * WEIGHT_PITCH;
}

DEVICE bool warp_has_tiles(const Job& job) {
    return warp_id() * WARP_TILES < job.tile_rows;
}

// Multiplies COUNT neighbouring chunks. `inputs` has this lane's `ldmatrix` row in each fragment.
template <int COUNT>
DEVICE void multiply_chunks(const u8* tiles, const u8* stage, const int (&inputs)[ITEM_FRAGMENTS],
                            WarpSums& sums) {
    const auto tile_at = [&](int chunk, int row) { return tiles + row * WEIGHT_PITCH + chunk * TILE_BYTES; };
    const auto input_at = [&](int chunk, int n) { return stage + inputs[n] + chunk * CHUNK_BYTES; };
    if constexpr (ITEM_FRAGMENTS == 1) {
        multiply_run<COUNT>(tile_at, [&](int chunk) { return input_at(chunk, 0); }, lane_id(), sums[0]);
    } else {
#pragma unroll
        for (int chunk = 0; chunk < COUNT; chunk++) {
            multiply_dequantized([&](int row) { return tile_at(chunk, row); },
                                 [&](int n) { return input_at(chunk, n); }, sums);
        }
    }
}

// Computes this warp's sums over one slice.
DEVICE void consume_slice(const Jobs& jobs, const Job& job, int slice, Pipeline& pipeline, WarpSums& sums) {
    const int tile_offset = warp_id() * WARP_TILES * WEIGHT_PITCH;
    int input_offsets[ITEM_FRAGMENTS];
#pragma unroll
    for (int n = 0; n < ITEM_FRAGMENTS; n++) {
        // The columns of B that have no item repeat the last one.
        const int item = min(n * MMA_N + lane_id() % LDMATRIX_ROWS, job.items.count - 1);
        input_offsets[n] = stage_weight_bytes(jobs.args) + item * INPUT_PITCH +
                           lane_id() / LDMATRIX_ROWS * LDMATRIX_ROW_BYTES;
    }

    const bool has_tiles = warp_has_tiles(job);
    jobs.for_each_run(slice, [&](int, int chunk_count) {
        const u8* stage = pipeline.stage();
        pipeline.ring.wait_full(pipeline.cursor);
        if (has_tiles && chunk_count == STAGE_CHUNKS) {
            multiply_chunks<STAGE_CHUNKS>(stage + tile_offset, stage, input_offsets, sums);
        } else if (has_tiles) {
#pragma unroll 1
            for (int chunk = 0; chunk < chunk_count; chunk++) {
                multiply_chunks<1>(stage + tile_offset + chunk * TILE_BYTES, stage + chunk * CHUNK_BYTES,
                                   input_offsets, sums);
            }
        }
        pipeline.ring.release(pipeline.cursor.stage);
        pipeline.advance();
    });
}

DEVICE void consume_job(const Jobs& jobs, const Job& job, Pipeline& pipeline, WarpSums& sums) {
    if constexpr (LOCAL_SLICES == 1) return consume_slice(jobs, job, job.slice(), pipeline, sums);
    jobs.for_each_slice(job, [&](int slice) {
        WarpSums slice_sums = {};
        consume_slice(jobs, job, slice, pipeline, slice_sums);
#pragma unroll
        for (int i = 0; i < WARP_FRAGMENTS * C_REGISTERS; i++) {
            ((float*)sums)[i] += ((const float*)slice_sums)[i];
        }
    });
}

// The epilogue of one warp's fragments. The slices of a band share these out: each sends its sums of a
// fragment to that fragment's owner, which adds them in the order of the slices.
struct WarpEpilogue {
    static constexpr int OWNED_FRAGMENTS = ceil_div(WARP_FRAGMENTS, K_SLICES);

    const Jobs& jobs;
    const Job& job;
    SharedMemory& memory;

    DEVICE void run(const WarpSums& sums) const {
        if (K_SLICES > 1) publish(sums);

        // The biases and residuals are loaded first, so that their latencies overlap.
        OutputFragment<LANE_FEATURES> outputs[OWNED_FRAGMENTS];
        for_each_owned([&](int i, int fragment) { outputs[i].load(jobs.args.epilogue, place_of(fragment)); });
        for_each_owned([&](int i, int fragment) {
            float features[LANE_FEATURES];
            transpose(K_SLICES > 1 ? collect(fragment) : true_sums(sums, fragment), features);
            const float rescale = RESCALE ? memory.rescales[outputs[i].place.row] : 1.0f;
            outputs[i].store(jobs.args.epilogue, features, rescale);
        });
    }

private:
    DEVICE static int first_item(int fragment) {
        return fragment / WARP_TILES * MMA_N;
    }

    DEVICE static int tile_in_band(int fragment) {
        return warp_id() * WARP_TILES + fragment % WARP_TILES;
    }

    DEVICE bool exists(int fragment) const {
        return first_item(fragment) < job.items.count && tile_in_band(fragment) < job.tile_rows;
    }

    DEVICE bool lane_has_sums(int fragment) const {
        return first_item(fragment) + c_column(lane_id(), 0) < job.items.count;
    }

    // The warps start at different slices, so that even a few fragments are spread over all of them.
    template <class Visit>
    DEVICE void for_each_owned(Visit visit) const {
        const int first = (job.slice() + warp_id() * WARP_FRAGMENTS) % K_SLICES;
#pragma unroll
        for (int i = 0; i < OWNED_FRAGMENTS; i++) {
            const int fragment = first + i * K_SLICES;
            if (fragment < WARP_FRAGMENTS && exists(fragment)) visit(i, fragment);
        }
    }

    DEVICE Place place_of(int fragment) const {
        const int index = first_item(fragment) + lane_id() / QUAD_LANES;
        const int item = jobs.item(job, index);
        const int tile_row = job.first_tile_row + tile_in_band(fragment);
        const int feature = tile_row * TILE_ROWS + lane_id() % QUAD_LANES * LANE_FEATURES;
        const Slots& slots = jobs.args.slots;
        return {slots.row(item), slots.slot(item), job.items.matrix, feature, index < job.items.count};
    }

    DEVICE static float4 true_sums(const WarpSums& sums, int fragment) {
        const auto sum = [&](int i) {
            const float scaled = sums[fragment / WARP_TILES][fragment % WARP_TILES][i];
            return ITEM_FRAGMENTS == 1 ? normalized_sum(scaled, c_half(i)) : true_sum(scaled);
        };
        return {sum(0), sum(1), sum(2), sum(3)};
    }

    // Each job has a mailbox for every lane of every fragment.
    static constexpr int JOB_MAILBOXES = CONSUMER_THREADS * WARP_FRAGMENTS;
    DEVICE Mailbox* mailbox(int job_index, int fragment) const {
        return jobs.args.mailboxes + job_index * JOB_MAILBOXES + fragment * CONSUMER_THREADS + threadIdx.x;
    }

    DEVICE void publish(const WarpSums& sums) const {
#pragma unroll
        for (int fragment = 0; fragment < WARP_FRAGMENTS; fragment++) {
            if (!exists(fragment) || !lane_has_sums(fragment)) continue;
            mailbox(job.index, fragment)->publish(true_sums(sums, fragment));
        }
    }

    DEVICE float4 collect(int fragment) const {
        float4 total = {};
        if (!lane_has_sums(fragment)) return total;
        float4 slices[K_SLICES];
        receive(mailbox(job.index - job.slice(), fragment), JOB_MAILBOXES, K_SLICES, {}, slices);
#pragma unroll
        for (const float4& slice : slices) {
            total = {total.x + slice.x, total.y + slice.y, total.z + slice.z, total.w + slice.w};
        }
        return total;
    }

    // Turns a C fragment into neighbouring features of one item.
    DEVICE void transpose(float4 fragment, float (&features)[LANE_FEATURES]) const {
        auto& items = memory.transposed[warp_id()];
        const float registers[C_REGISTERS] = {fragment.x, fragment.y, fragment.z, fragment.w};
        __syncwarp();
#pragma unroll
        for (int i = 0; i < C_REGISTERS; i++) {
            items[c_column(lane_id(), i)][fragment_row(lane_id(), c_half(i))] = registers[i];
        }
        __syncwarp();
        typedef Pack<float, LANE_FEATURES> Vector;
        const Vector own = ((const Vector*)items[lane_id() / QUAD_LANES])[lane_id() % QUAD_LANES];
#pragma unroll
        for (int i = 0; i < LANE_FEATURES; i++) {
            features[i] = own.at[i];
        }
    }
};

// Computes every row's factor for a split norm, with ROW_LANES consumer threads for each.
template <int ROW_LANES>
DEVICE void find_rescales(const Args& args, SharedMemory& memory) {
#pragma unroll 1
    for (int first = 0; first < args.rows; first += CONSUMER_THREADS / ROW_LANES) {
        const int row = first + threadIdx.x / ROW_LANES;
        const float rescale = args.epilogue.rescale<ROW_LANES>(min(row, args.rows - 1));
        if (threadIdx.x % ROW_LANES == 0) memory.rescales[row] = rescale;
    }
}

struct Phase : BasePhase {
    static constexpr bool ROUTED = STACK == PER_EXPERT;

    DEVICE static void produce_weights(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const Args args = args_of<Args>(descriptor);
        const Jobs jobs(args, pipeline.routing_table);
        const TiledMatrix w = args.w;
        jobs.for_each([&](const Job& job) {
            const u8* tiles = w.tile(job.items.matrix * w.tile_rows() + job.first_tile_row, 0);
            jobs.for_each_run(job, [&](int first_chunk, int chunk_count) {
                RowCopy copy;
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
        if (ROUTED && !descriptor.reuses_routing) start();
        jobs.for_each([&](const Job& job) {
            const bf16* own_input = args.slots.input(args.x, jobs.item(job, lane_id()));
            const RowGather<GROUP_ITEMS, STAGE_CHUNKS * CHUNK_BYTES> gather(args.x.data, own_input,
                                                                            job.items.count);
            start();
            jobs.for_each_run(job, [&](int first_chunk, int chunk_count) {
                pipeline.ring.wait_empty(pipeline.cursor);
                gather.start(pipeline.stage() + weight_bytes, INPUT_PITCH, first_chunk * CHUNK_BYTES,
                             chunk_count * CHUNK_BYTES);
                pipeline.ring.commit(INPUTS, pipeline.cursor.stage);
                pipeline.advance();
            });
        });
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        DYNAMIC_SHARED(shared);
        SharedMemory& memory = *(SharedMemory*)shared;
        const Args args = args_of<Args>(descriptor);
        wait_for_phase_start();
        if (ROUTED && !descriptor.reuses_routing) {
            sync_routing();
            ExpertGroups(pipeline.routing_table, args.rows, args.slots).sort<GROUP_ITEMS>();
            sync_routing();
        }
        if (RESCALE) {
            // A few rows take a warp each, as they do in gemv.cu.
            const bool is_few = ITEM_FRAGMENTS == 1 && args.rows <= CONSUMER_WARPS;
            is_few ? find_rescales<WARP_SIZE>(args, memory) : find_rescales<MMA_N>(args, memory);
        }

        const Jobs jobs(args, pipeline.routing_table);
        jobs.for_each([&](const Job& job) {
            WarpSums sums = {};
            consume_job(jobs, job, pipeline, sums);
            if (RESCALE && job.index == blockIdx.x) sync_first_threads(CONSUMER_THREADS);
            WarpEpilogue{jobs, job, memory}.run(sums);
        });
    }
};
