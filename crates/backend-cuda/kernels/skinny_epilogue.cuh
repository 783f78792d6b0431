// Takes the sums of one job of skinny_gemm.cu to the results, by way of the other slices of its band.
//
// Defines: those of skinny_jobs.cuh; ITEM_FRAGMENTS, the B fragments that hold a group's items;
// MAX_ROWS; SHARED_BYTES, the shared memory that the launch has.
#ifndef SKINNY_EPILOGUE_CUH
#define SKINNY_EPILOGUE_CUH
#include "skinny_jobs.cuh"
#include "skinny_tile.cuh"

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

// The epilogue of one warp's fragments. The slices of a band share these out: each sends its sums of a
// fragment to that fragment's owner, which adds them in the order of the slices.
struct WarpEpilogue {
    static constexpr int OWNED_FRAGMENTS = ceil_div(WARP_FRAGMENTS, K_SLICES);

    const Jobs& jobs;
    const Job& job;
    SharedMemory& memory;

    DEVICE void prefetch_adapters() const {
        if (!ADAPTED) return;
        for_each_owned([&](int, int fragment) {
            jobs.args.adapters.prefetch<LANE_FEATURES>(jobs.args.epilogue, place_of(fragment));
        });
    }

    // The first half, which sends the sums to their owners.
    DEVICE void publish(const WarpSums& sums) const {
#pragma unroll
        for (int fragment = 0; fragment < WARP_FRAGMENTS; fragment++) {
            if (!exists(fragment) || !lane_has_sums(fragment)) continue;
            mailbox(job.index, fragment)->publish(true_sums(sums, fragment));
        }
    }

    DEVICE void store(const WarpSums& sums, ForwardedCopy copy) const {
        // The biases and residuals are loaded first, so that their latencies overlap.
        OutputFragment<LANE_FEATURES> outputs[OWNED_FRAGMENTS];
        for_each_owned([&](int i, int fragment) { outputs[i].load(jobs.args.epilogue, place_of(fragment)); });
        for_each_owned([&](int i, int fragment) {
            float features[LANE_FEATURES];
            transpose(K_SLICES > 1 ? collect(fragment) : true_sums(sums, fragment), features);
            const float rescale = RESCALE ? memory.rescales[outputs[i].place.row] : 1.0f;
            jobs.args.adapters.expand(jobs.args.epilogue, outputs[i].place, features);
            outputs[i].store(jobs.args.epilogue, features, rescale);
            outputs[i].visit_next_input(jobs.args.epilogue, features,
                                        [&](void* at, auto values) { copy.send(at, values); });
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

DEVICE void find_rescales(const Args& args, SharedMemory& memory) {
    // A few rows take a warp each, as they do in gemv.cu.
    const bool is_few = ONE_ROW || (ITEM_FRAGMENTS == 1 && args.rows <= CONSUMER_WARPS);
    if (RESCALE) is_few ? find_rescales<WARP_SIZE>(args, memory) : find_rescales<MMA_N>(args, memory);
}
#endif
