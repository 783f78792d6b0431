// Split-KV attention for the rows of short spans, with the head norms, RoPE and the cache append fused in. It
// runs as a kernel or as a phase of the megakernel. For the idea, see Flash-Decoding
// (https://crfm.stanford.edu/2023/10/12/flashdecoding.html).
//
// Defines: those of decode_merge.cuh and flash_attention.cuh; GQA_GROUP, the query heads of one part; APPEND,
// if this kernel writes the new keys and values to the cache; HEAD_NORM, if the queries and keys have norms;
// GAINS, the floats of all its norms; MAX_SPAN_ROWS; SHARED_BYTES, the shared memory that the launch has.
#include "decode_merge.cuh"
#include "flash_attention.cuh"

struct WarpMemory {
    KV keys[WARP_TILE_KEYS * KV_PITCH];
    // The warp's results replace its values at the end of each split.
    union alignas(CP_ASYNC_BYTES) {
        KV values[WARP_TILE_KEYS * KV_PITCH];
        struct {
            float output[KEY_DIM];
            float max, sum;
        } results[GQA_GROUP];
    };
};

struct SharedMemory {
    WarpMemory warps[TILE_WARPS];
    bf16 queries[GQA_GROUP * Q_PITCH];
    // Where each warp receives a forwarded head.
    bf16 received[MAX_WARPS][KEY_DIM];
    float gains[GAINS ? GAINS : 1];
    // For this row, and then for each earlier row of its span. The extra pair allows for no RoPE.
    Rotation rotations[MAX_SPAN_ROWS][ROPE_PAIRS + 1];
    Share share;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

#ifdef IN_MEGAKERNEL
// How a phase gets the step's heads and stores its output, either of which may be forwarded.
struct StepValues {
    const PhaseDescriptor& descriptor;
    PhaseStart start;

    // Gives an address from which a head can be read until the next call. A whole warp calls this.
    template <class T>
    DEVICE const T* input(const T* head, SharedMemory& memory) const {
        if (!descriptor.input.exists()) return head;
        constexpr int HEAD_BYTES = KEY_DIM * sizeof(bf16);
        u8* own = (u8*)memory.received[warp_id()];
        __syncwarp();
        descriptor.input.receive<1, HEAD_BYTES>(own, 0, [&](int) { return head; }, 1, HEAD_BYTES);
        return (const T*)own;
    }

    DEVICE void wait_to_store() {
        start.wait();
    }

    DEVICE void store(u32* to, u32 pair) const {
        descriptor.output.send(to, pair);
        *to = pair;
    }
};
#else
// The same for a kernel of its own.
struct StepValues {
    template <class T>
    DEVICE const T* input(const T* head, SharedMemory&) const {
        return head;
    }

    DEVICE void wait_to_store() {}

    DEVICE void store(u32* to, u32 pair) const {
        *to = pair;
    }
};
#endif

// Starts a warp's copy of the tile that begins at key `start`. The keys after `last` become zero.
DEVICE void start_tile_copy(KV* tile, const Args& args, const Share& share, KvPart part, u32 page, int start,
                            int last) {
    const CachedRows rows(args.cache, part, page, share.kv_head(), start);
    rows.copy_to<WARP_TILE_KEYS, WARP_SIZE>(tile, 0, last - start);
}

// The same as a group of its own, which is empty if the share has no such tile.
DEVICE void refill_tile(KV* tile, const Args& args, const Share& share, KvPart part, u32 page, int start) {
    __syncwarp();
    if (start <= share.last) start_tile_copy(tile, args, share, part, page, start, share.last);
    cp_async_commit();
}

// Computes RoPE's sines and cosines for the query and the new keys, with THREAD_COUNT threads.
template <int THREAD_COUNT>
DEVICE void compute_rotations(const Args& args, const Share& share, SharedMemory& memory, int thread) {
    const int rows = 1 + max(0, share.position - share.first_new);
    for (int i = thread; i < rows * ROPE_PAIRS; i += THREAD_COUNT) {
        const int rows_back = i / max(ROPE_PAIRS, 1);
        const int pair = i - rows_back * ROPE_PAIRS;
        memory.rotations[rows_back][pair] = args.rope.rotation(args.rows[share.row - rows_back], pair);
    }
}

// Takes the gains' latency out of the step's own time. A whole warp calls this.
DEVICE void start_gains_copy(const Args& args, SharedMemory& memory) {
    for (int i = lane_id(); i < GAINS; i += WARP_SIZE) {
        cp_async_float(memory.gains + i, args.gains + i, true);
    }
}

enum NormOf { QUERY_NORM, KEY_NORM, VALUE_HEAD_NORM };

DEVICE Norm head_norm(const Args& args, const SharedMemory& memory, NormOf which) {
    return {memory.gains + which * KEY_DIM, args.eps[which]};
}

// Does everything that needs no result of this step. LOADERS warps share the work, and this is warp `loader`.
template <int LOADERS>
DEVICE void prefetch_share(const Args& args, int block, SharedMemory& memory, int loader) {
    Share share = find_share(args, block);
    if (!share.is_empty()) {
        // The new keys are left as zero for now.
        const int last_old = min(share.last, share.first_new - 1);
        // Lane w looks up the page of warp w's first tile.
        const u32 first_pages = share.page_of(min(share.begin + lane_id() * WARP_TILE_KEYS, share.last));
        share.first_new_page = share.page_of(min(share.first_new, share.last));
        share.last_page = share.page_of(share.last);
        compute_rotations<LOADERS * WARP_SIZE>(args, share, memory, loader * WARP_SIZE + lane_id());
        if (loader == 0) start_gains_copy(args, memory);

        int start = share.begin + loader * WARP_TILE_KEYS;
#pragma unroll 1
        for (int warp = loader; warp < TILE_WARPS && start <= share.last; warp += LOADERS) {
            const u32 page = __shfl_sync(ALL_LANES, first_pages, warp);
            start_tile_copy(memory.warps[warp].keys, args, share, KEYS, page, start, last_old);
            start_tile_copy(memory.warps[warp].values, args, share, VALUES, page, start, last_old);
            start += LOADERS * WARP_TILE_KEYS;
        }
    }
    if (loader == 0 && lane_id() == 0) memory.share = share;
    cp_async_commit();
    cp_async_wait<0>();
}

// Normalises and rotates one query head of the group. A whole warp calls this.
DEVICE void load_query(const Args& args, const Share& share, SharedMemory& memory, const StepValues& step,
                       int query) {
    Head head;
    head.load(step.input(args.q[share.row] + (share.group * GQA_GROUP + query) * KEY_DIM, memory));
    if (HEAD_NORM) head.normalise(head_norm(args, memory, QUERY_NORM));
    if (SCALE_QUERIES) head.scale(args.q_scale.at(share.position));
    head.rotate(memory.rotations[0]);
    head.store(memory.queries + query * Q_PITCH);
}

// Takes a key or a value that this step computed, appends it to the cache, and fills the gap that the
// prefetch left for it. The blocks of the span's other rows may append identical values too. A whole warp
// calls this.
DEVICE void load_new_head(const Args& args, const Share& share, SharedMemory& memory, const StepValues& step,
                          KvPart part, int position) {
    const int rows_back = share.position - position;
    const bool in_first_page = position / BLOCK_TOKENS == share.first_new / BLOCK_TOKENS;
    const u32 page = in_first_page ? share.first_new_page : share.last_page;
    const CachedRows cached(args.cache, part, page, share.kv_head(), position);

    Head head;
    float scale = 1;
    if (APPEND) {
        if (part == KEYS) {
            head.load(step.input(args.k[share.row - rows_back] + share.kv_head() * KEY_DIM, memory));
            if (HEAD_NORM) head.normalise(head_norm(args, memory, KEY_NORM));
            head.rotate(memory.rotations[rows_back]);
        } else {
            head.load(step.input(args.v[share.row - rows_back] + share.kv_head() * KEY_DIM, memory));
            if (VALUE_NORM) head.normalise(head_norm(args, memory, VALUE_HEAD_NORM));
        }
        if (INT8_CACHE) scale = head.fit_int8<bf16>(0, KEY_DIM);
        head.store(cached.elements);
        if (INT8_CACHE && lane_id() == 0) *cached.scales = scale;
    } else {
        head.load(cached.elements);
        if (INT8_CACHE) scale = *cached.scales;
    }

    // The later rounds will read it from the cache.
    if (position - share.begin >= ROUND_KEYS) return;
    WarpMemory& owner = memory.warps[(position - share.begin) / WARP_TILE_KEYS];
    KV* tile = part == KEYS ? owner.keys : owner.values;
    head.store(tile + position % WARP_TILE_KEYS * KV_PITCH);
    if (INT8_CACHE && lane_id() == 0) *scale_of_row(tile, position % WARP_TILE_KEYS) = scale;
}

// Loads this step's heads, which the warps take in turn: the queries, and then each new key and its value.
DEVICE void load_new_heads(const Args& args, const Share& share, SharedMemory& memory,
                           const StepValues& step) {
    const int new_keys = max(0, share.last + 1 - share.first_new);
    for (int task = warp_id(); task < GQA_GROUP + 2 * new_keys; task += WARPS) {
        if (task < GQA_GROUP) {
            load_query(args, share, memory, step, task);
        } else {
            const int new_head = task - GQA_GROUP;
            load_new_head(args, share, memory, step, new_head % 2 == 0 ? KEYS : VALUES,
                          share.first_new + new_head / 2);
        }
    }
}

constexpr int QUERY_HALVES = ceil_div(GQA_GROUP, HALF_ROWS);
typedef FlashAttention<1, WARP_TILE_KEYS, QUERY_HALVES> WarpAttention;

DEVICE void store_warp_results(WarpAttention& attention, WarpMemory& own) {
#pragma unroll
    for (int half = 0; half < QUERY_HALVES; half++) {
        const float sum = warp_reduce_sum<QUAD_LANES>(attention.row_sum[0][half]);
        const int query = fragment_row(lane_id(), half);
        if (query >= GQA_GROUP) continue;
        auto& result = own.results[query];
        if (lane_id() % QUAD_LANES == 0) {
            result.max = attention.row_max[0][half];
            result.sum = sum;
        }
        attention.for_each_output_pair(0, half, [&](int pair, float first, float second) {
            ((float2*)result.output)[pair] = {first, second};
        });
    }
}

// Attends to this warp's tiles in the split that begins at key `begin`. The keys of the next tile are copied
// while these values are in use, and its values while its keys are, so one group of copies is always pending.
// After the split's last tile that is the next split's keys, and the results take the values' place.
DEVICE void attend_to_tiles(const Args& args, const Share& share, int begin, SharedMemory& memory) {
    const Scoring scoring = args.scoring;
    WarpMemory& own = memory.warps[warp_id()];
    // The rows of the `mma` tile that have no query repeat the last one.
    const auto query_at = [&](int query) { return memory.queries + min(query, GQA_GROUP - 1) * Q_PITCH; };
    const int last = min(share.last, begin + share.split_keys - 1);

    WarpAttention attention;
    int start = begin + warp_id() * WARP_TILE_KEYS;
    // Pages are looked up a round before their copies start, to hide the table's latency.
    u32 next_page = share.page_if_own(start + ROUND_KEYS);
    for (; start <= last; start += ROUND_KEYS) {
        const int next_start = start + ROUND_KEYS;
        const u32 page_after_next = share.page_if_own(start + 2 * ROUND_KEYS);

        cp_async_wait<1>();
        __syncwarp();
        attention.compute_scores(query_at, own.keys);
        refill_tile(own.keys, args, share, KEYS, next_page, next_start);

        attention.update_softmax(scoring, false, [&](int, int key) {
            return start + key >= share.first_key && start + key <= last;
        });

        cp_async_wait<1>();
        __syncwarp();
        attention.accumulate_values(own.values);
        if (next_start <= last) refill_tile(own.values, args, share, VALUES, next_page, next_start);
        next_page = page_after_next;
    }
    __syncwarp();
    store_warp_results(attention, own);
}

// Merges the warps' results, with a thread for each pair of dims, and in the last split the attention sink.
// It then either publishes them, or merges the other splits and stores the output.
DEVICE void merge_results(const Args& args, const Share& share, int split, const SharedMemory& memory,
                          StepValues& step) {
    const bool is_last = split + 1 == share.row_splits;
    const bool finishes = is_last && last_split_merges(share.row_splits);
    if (finishes) step.wait_to_store();
#pragma unroll 1
    for (int pair = threadIdx.x; pair < GROUP_PAIRS; pair += THREADS) {
        const int query = pair / HEAD_PAIRS;
        AttentionState states[TILE_WARPS + 1];
#pragma unroll
        for (int warp = 0; warp < TILE_WARPS; warp++) {
            const auto& result = memory.warps[warp].results[query];
            states[warp] = {result.max, result.sum, ((const float2*)result.output)[pair % HEAD_PAIRS]};
        }
        // A sink is a key whose value is zero.
        if (is_last) states[TILE_WARPS] = {args.scoring.sink(share.group * GQA_GROUP + query) * LOG2_E, 1.0f};
        const AttentionState merged = merge_states(states);

        const PublishedPair published(args, share, pair);
        if (finishes) {
            store_pair(args, share, step, pair,
                       collect_states(merged, published.first, published.stride, split));
        } else {
            published.of(split)->publish(to_floats(merged));
        }
    }
}

// Does the rest, once the step's inputs exist and every warp can see what `prefetch_share` did.
DEVICE void attend_to_share(const Args& args, SharedMemory& memory, StepValues& step) {
    const Share share = memory.share;
    if (share.is_empty()) return;
    const bool has_tiles = TILE_WARPS == WARPS || warp_id() < TILE_WARPS;
    load_new_heads(args, share, memory, step);
    sync_first_threads(THREADS);
#pragma unroll 1
    for (int split = share.first_split, begin = share.begin;; split++) {
        if (has_tiles) attend_to_tiles(args, share, begin, memory);
        sync_first_threads(THREADS);
        begin += share.split_keys;
        const int next_start = begin + warp_id() * WARP_TILE_KEYS;
        const u32 next_page = share.page_if_own(next_start);
        merge_results(args, share, split, memory, step);
        if (begin > share.last) return;
        sync_first_threads(THREADS);
        if (has_tiles)
            refill_tile(memory.warps[warp_id()].values, args, share, VALUES, next_page, next_start);
    }
}

#ifdef IN_MEGAKERNEL
// The megakernel's blocks take the shares in turn. The prefetch warp prepares the first of each. They merge
// only after they have published all their splits, so none waits for a block that is itself waiting.
struct Phase : BasePhase {
    static constexpr bool PREFETCHES = true;

    DEVICE static void prefetch(const PhaseDescriptor& descriptor, u8* buffer) {
        const Args& args = args_of<Args>(descriptor);
        if (blockIdx.x < share_count(args)) prefetch_share<1>(args, blockIdx.x, *(SharedMemory*)buffer, 0);
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const Args& args = args_of<Args>(descriptor);
        SharedMemory& memory = *(SharedMemory*)pipeline.prefetch_buffer;
        const int shares = share_count(args);
        StepValues step = {descriptor};
        handovers.prefetched.wait(descriptor.parity);
        if (!descriptor.input.exists()) step.start.wait();
        for (int block = blockIdx.x; block < shares; block += gridDim.x) {
            if (block != blockIdx.x) {
                if (find_share(args, block).is_empty()) continue;
                sync_first_threads(THREADS);
                prefetch_share<WARPS>(args, block, memory, warp_id());
                sync_first_threads(THREADS);
            }
            attend_to_share(args, memory, step);
        }
        for (int block = blockIdx.x; block < shares && !last_split_merges(args.max_splits);
             block += gridDim.x) {
            merge_published(args, shares <= gridDim.x ? memory.share : find_share(args, block), step);
        }
        step.start.wait();
    }
};
#else
// A block may wait only for those that started before it. So if a row has several shares, each of them has a
// second block, later in the grid, that does its part of `merge_published`.
KERNEL(THREADS, TILE_WARPS == WARPS ? 2 : 1)
decode_attention(const __grid_constant__ DecodeAttentionArgs args) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    const int shares = share_count(args);
    const bool attends = blockIdx.x < shares;
    if (attends) prefetch_share<WARPS>(args, blockIdx.x, memory, warp_id());
    __syncthreads();
    await_inputs();
    start_next_kernel();
    StepValues step;
    if (attends) attend_to_share(args, memory, step);
    if (!last_split_merges(args.max_splits) && (!attends || gridDim.x == shares)) {
        merge_published(args, find_share(args, blockIdx.x % shares), step);
    }
}
#endif
