// Split-KV attention for the rows of short spans, with the head norms, RoPE and the cache append fused in. It
// runs as a kernel or as a phase of the megakernel. For the idea, see Flash-Decoding
// (https://crfm.stanford.edu/2023/10/12/flashdecoding.html).
//
// A block takes one split of the keys of one KV head of one row. The query heads of that head's GQA group are
// the rows of one `mma` tile, so the cache is read once for all of them. Within a split, the warps take tiles
// in turn:
//
//          first_key                                       first_new   position
//            v                                                      v    v
//   keys   |  ..............................|.............................  |
//          | split 0                        | split 1, the last             |
//          | round 0       | round 1        | round 0       | round 1       |
//   warp   | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3  | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3 |
//
// The first round is prefetched before the queries exist. At the end, the block of the last split merges the
// others. Where the splits lie depends only on the row's position, and so does the order of its sums.
//
// Defines: those of flash_attention.cuh and rope.cuh; Q, K and V, the types of the inputs; GQA_GROUP;
// WARP_TILE_KEYS; WARPS; APPEND, if this kernel writes the new keys and values to the cache; HEAD_NORM;
// MAX_SPAN_ROWS; SHARED_BYTES, the shared memory that the launch has.
#include "flash_attention.cuh"
#include "rope.cuh"
#include "split_kv.cuh"

constexpr int ROUND_KEYS = WARPS * WARP_TILE_KEYS;
constexpr int THREADS = WARPS * WARP_SIZE;

HOST_STRUCT(DecodeAttentionArgs);
typedef DecodeAttentionArgs Args;

// One block's work.
struct Split {
    const u32* page_table;
    int kv_head, row, position;
    // Which of the row's splits this is. A row with few keys has fewer splits than the grid allows for.
    int index, count;
    // The blocks from one split of this row and head to the next.
    int block_stride;
    // The first key that the row sees.
    int first_key;
    // The keys of this split. `begin` is a multiple of WARP_TILE_KEYS.
    int begin, last;
    // The split's keys from this one on are computed in this step.
    int first_new;
    // The new keys lie in at most two pages.
    u32 first_new_page, last_page;

    DEVICE bool is_empty() const {
        return index >= count;
    }
    DEVICE u32 page_of(int key) const {
        return page_table[key / BLOCK_TOKENS];
    }
};

// Blocks count through KV heads, then rows, then splits. They start in that order, so a last split never
// waits for a block that has yet to start.
DEVICE Split find_split(const Args& args, int block) {
    Split split;
    split.block_stride = args.cache.heads * args.row_count;
    split.index = block / split.block_stride;
    split.kv_head = block % args.cache.heads;
    split.row = block % split.block_stride / args.cache.heads;
    if (args.short_rows) split.row = args.short_rows[split.row];

    const Row row = args.rows[split.row];
    split.page_table = block_table(args.rows, row, args.cache.pool);
    split.position = row.position;
    split.first_key = args.cache.window_start(row.position);

    const int origin = split.first_key / WARP_TILE_KEYS * WARP_TILE_KEYS;
    const int keys = row.position + 1 - origin;
    const int split_keys = ceil_div(keys, args.max_splits * ROUND_KEYS) * ROUND_KEYS;
    split.count = ceil_div(keys, split_keys);
    split.begin = origin + split.index * split_keys;
    split.last = min(row.position, split.begin + split_keys - 1);
    split.first_new = max(split.begin, row.span_position);
    return split;
}

// A warp's keys and values, which its results replace at the end.
union WarpMemory {
    struct {
        KV keys[WARP_TILE_KEYS * KV_PITCH];
        KV values[WARP_TILE_KEYS * KV_PITCH];
    } tile;
    struct {
        float output[KEY_DIM];
        float max, sum;
    } results[GQA_GROUP];
};

struct SharedMemory {
    WarpMemory warps[WARPS];
    bf16 queries[GQA_GROUP * Q_PITCH];
    // For this row, and then for each earlier row of its span. The extra pair allows for no RoPE.
    Rotation rotations[MAX_SPAN_ROWS][ROPE_PAIRS + 1];
    Split split;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// Starts a warp's copy of the tile that begins at key `start`. The keys after `last` become zero.
DEVICE void start_tile_copy(KV* tile, const Args& args, const Split& split, KvPart part, u32 page, int start,
                            int last) {
    const CachedRows rows(args.cache, part, page, split.kv_head, start);
    rows.copy_to<WARP_TILE_KEYS, WARP_SIZE>(tile, 0, last - start);
}

// Computes RoPE's sines and cosines for the query and the new keys, with THREAD_COUNT threads.
template <int THREAD_COUNT>
DEVICE void compute_rotations(const Args& args, const Split& split, SharedMemory& memory, int thread) {
    const int rows = 1 + max(0, split.position - split.first_new);
    for (int i = thread; i < rows * ROPE_PAIRS; i += THREAD_COUNT) {
        const int rows_back = i / max(ROPE_PAIRS, 1);
        const int pair = i - rows_back * ROPE_PAIRS;
        memory.rotations[rows_back][pair] = args.rope.rotation(args.rows[split.row - rows_back], pair);
    }
}

// Does everything that needs no result of this step. LOADERS warps share the work, and this is warp `loader`.
template <int LOADERS>
DEVICE void prefetch_split(const Args& args, int block, SharedMemory& memory, int loader) {
    Split split = find_split(args, block);
    if (!split.is_empty()) {
        // The new keys are left as zero for now.
        const int last_old = min(split.last, split.first_new - 1);
        // Lane w looks up the page of warp w's first tile.
        const u32 first_pages = split.page_of(min(split.begin + lane_id() * WARP_TILE_KEYS, split.last));
        split.first_new_page = split.page_of(min(split.first_new, split.last));
        split.last_page = split.page_of(split.last);
        compute_rotations<LOADERS * WARP_SIZE>(args, split, memory, loader * WARP_SIZE + lane_id());

        int start = split.begin + loader * WARP_TILE_KEYS;
#pragma unroll 1
        for (int warp = loader; warp < WARPS && start <= split.last; warp += LOADERS) {
            const u32 page = __shfl_sync(ALL_LANES, first_pages, warp);
            start_tile_copy(memory.warps[warp].tile.keys, args, split, KEYS, page, start, last_old);
            start_tile_copy(memory.warps[warp].tile.values, args, split, VALUES, page, start, last_old);
            start += LOADERS * WARP_TILE_KEYS;
        }
    }
    if (loader == 0 && lane_id() == 0) memory.split = split;
    cp_async_commit();
    cp_async_wait<0>();
}

// Normalises and rotates one query head of the group. A whole warp calls this.
DEVICE void load_query(const Args& args, const Split& split, SharedMemory& memory, int query) {
    Head head;
    head.load(args.q[split.row] + (split.kv_head * GQA_GROUP + query) * KEY_DIM);
    if (HEAD_NORM) head.normalise(args.q_norm);
    head.rotate(memory.rotations[0]);
    head.store(memory.queries + query * Q_PITCH);
}

// Takes a key or a value that this step computed, appends it to the cache, and fills the gap that the
// prefetch left for it. The blocks of the span's other rows may append identical values too. A whole warp
// calls this.
DEVICE void load_new_head(const Args& args, const Split& split, SharedMemory& memory, KvPart part,
                          int position) {
    const int rows_back = split.position - position;
    const bool in_first_page = position / BLOCK_TOKENS == split.first_new / BLOCK_TOKENS;
    const u32 page = in_first_page ? split.first_new_page : split.last_page;
    const CachedRows cached(args.cache, part, page, split.kv_head, position);

    Head head;
    float scale = 1;
    if (APPEND) {
        if (part == KEYS) {
            head.load(args.k[split.row - rows_back] + split.kv_head * KEY_DIM);
            if (HEAD_NORM) head.normalise(args.k_norm);
            head.rotate(memory.rotations[rows_back]);
        } else {
            head.load(args.v[split.row - rows_back] + split.kv_head * KEY_DIM);
        }
        if (INT8_CACHE) scale = head.fit_int8<bf16>(0, KEY_DIM);
        head.store(cached.elements);
        if (INT8_CACHE && lane_id() == 0) *cached.scales = scale;
    } else {
        head.load(cached.elements);
        if (INT8_CACHE) scale = *cached.scales;
    }

    // The later rounds will read it from the cache.
    if (position - split.begin >= ROUND_KEYS) return;
    WarpMemory& owner = memory.warps[(position - split.begin) / WARP_TILE_KEYS];
    KV* tile = part == KEYS ? owner.tile.keys : owner.tile.values;
    head.store(tile + position % WARP_TILE_KEYS * KV_PITCH);
    if (INT8_CACHE && lane_id() == 0) *scale_of_row(tile, position % WARP_TILE_KEYS) = scale;
}

// Loads this step's heads, which the warps take in turn: the queries, and then each new key and its value.
DEVICE void load_new_heads(const Args& args, const Split& split, SharedMemory& memory) {
    const int new_keys = max(0, split.last + 1 - split.first_new);
    for (int task = warp_id(); task < GQA_GROUP + 2 * new_keys; task += WARPS) {
        if (task < GQA_GROUP) {
            load_query(args, split, memory, task);
        } else {
            const int new_head = task - GQA_GROUP;
            load_new_head(args, split, memory, new_head % 2 == 0 ? KEYS : VALUES,
                          split.first_new + new_head / 2);
        }
    }
}

constexpr int QUERY_HALVES = ceil_div(GQA_GROUP, HALF_ROWS);
typedef FlashAttention<1, WARP_TILE_KEYS, QUERY_HALVES> WarpAttention;

DEVICE void store_warp_results(const WarpAttention& attention, WarpMemory& own) {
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

// Attends to this warp's tiles. The keys of the next tile are copied while these values are in use, and its
// values while its keys are, so one group of copies is always pending.
DEVICE void attend_to_tiles(const Args& args, const Split& split, SharedMemory& memory) {
    const Scoring scoring = args.scoring;
    WarpMemory& own = memory.warps[warp_id()];
    // The rows of the `mma` tile that have no query repeat the last one.
    const auto query_at = [&](int query) { return memory.queries + min(query, GQA_GROUP - 1) * Q_PITCH; };
    const auto page_if_needed = [&](int key) { return key <= split.last ? split.page_of(key) : 0; };

    WarpAttention attention;
    int start = split.begin + warp_id() * WARP_TILE_KEYS;
    // Pages are looked up a round before their copies start, to hide the table's latency.
    u32 next_page = page_if_needed(start + ROUND_KEYS);
    for (; start <= split.last; start += ROUND_KEYS) {
        const int next_start = start + ROUND_KEYS;
        const u32 page_after_next = page_if_needed(start + 2 * ROUND_KEYS);
        const auto refill = [&](KV* tile, KvPart part) {
            __syncwarp();
            if (next_start <= split.last)
                start_tile_copy(tile, args, split, part, next_page, next_start, split.last);
            cp_async_commit();
        };

        cp_async_wait<1>();
        __syncwarp();
        attention.compute_scores(query_at, own.tile.keys);
        refill(own.tile.keys, KEYS);

        attention.update_softmax(scoring, false, [&](int, int key) {
            return start + key >= split.first_key && start + key <= split.last;
        });

        cp_async_wait<1>();
        __syncwarp();
        attention.accumulate_values(own.tile.values);
        refill(own.tile.values, VALUES);
        next_page = page_after_next;
    }
    store_warp_results(attention, own);
}

// Merges the warps' results, with a thread for each pair of dims. The last split goes on to merge the other
// splits and the attention sink, and stores the output. Every other split publishes its states for that.
DEVICE void merge_results(const Args& args, const Split& split, int block, const SharedMemory& memory) {
    constexpr int HEAD_PAIRS = KEY_DIM / 2;
    constexpr int BLOCK_PAIRS = GQA_GROUP * HEAD_PAIRS;
    const bool is_last = split.index + 1 == split.count;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < BLOCK_PAIRS; pair += THREADS) {
        const int query = 2 * pair / KEY_DIM;
        const int head = split.kv_head * GQA_GROUP + query;
        AttentionState states[WARPS + 1];
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const auto& result = memory.warps[warp].results[query];
            states[warp] = {result.max, result.sum, ((const float2*)result.output)[pair % HEAD_PAIRS]};
        }
        // A sink is a key whose value is zero.
        if (is_last) states[WARPS] = {args.scoring.sink(head) * LOG2_E, 1.0f};
        AttentionState merged = merge_states(states);

        PublishedState* own = args.published + block * BLOCK_PAIRS + pair;
        if (!is_last) {
            own->publish(merged);
            continue;
        }
        const int stride = split.block_stride * BLOCK_PAIRS;
        merged = collect_states(merged, own - split.index * stride, stride, split.index);
        const float inverse = __fdividef(1.0f, merged.sum);
        u32* output_pairs = (u32*)args.y[split.row];
        output_pairs[split.kv_head * BLOCK_PAIRS + pair] =
            to_bf16x2(merged.output.x * inverse, merged.output.y * inverse);
    }
}

// Does the rest, once the step's inputs exist and every warp can see what `prefetch_split` did.
DEVICE void attend_to_split(const Args& args, int block, SharedMemory& memory) {
    const Split split = memory.split;
    if (split.is_empty()) return;
    load_new_heads(args, split, memory);
    sync_first_threads(THREADS);
    attend_to_tiles(args, split, memory);
    sync_first_threads(THREADS);
    // Reading the split again keeps it out of the registers, which the loop over the tiles fills.
    merge_results(args, memory.split, block, memory);
}

#ifdef IN_MEGAKERNEL
// The megakernel's blocks take the launch's blocks in turn. The prefetch warp prepares the first of each.
struct Phase : BasePhase {
    static constexpr bool PREFETCHES = true;

    DEVICE static void prefetch(const PhaseDescriptor& descriptor, u8* buffer) {
        if (blockIdx.x >= descriptor.grid[0]) return;
        prefetch_split<1>(args_of<Args>(descriptor), blockIdx.x, *(SharedMemory*)buffer, 0);
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline& pipeline) {
        const Args& args = args_of<Args>(descriptor);
        SharedMemory& memory = *(SharedMemory*)pipeline.prefetch_buffer;
        wait_for_phase_start();
        for (int block = blockIdx.x; threadIdx.x < THREADS && block < descriptor.grid[0];
             block += gridDim.x) {
            if (block != blockIdx.x) {
                sync_first_threads(THREADS);
                prefetch_split<WARPS>(args, block, memory, warp_id());
                sync_first_threads(THREADS);
            }
            attend_to_split(args, block, memory);
        }
    }
};
#else
KERNEL(THREADS, 2) decode_attention(const __grid_constant__ DecodeAttentionArgs args) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    prefetch_split<WARPS>(args, blockIdx.x, memory, warp_id());
    __syncthreads();
    await_inputs();
    start_next_kernel();
    attend_to_split(args, blockIdx.x, memory);
}
#endif
