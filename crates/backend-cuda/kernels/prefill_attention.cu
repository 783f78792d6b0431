// Causal attention over the paged KV cache, for the rows of long spans.
//
// A block takes one head of up to BLOCK_QUERIES rows of a run, and each warp takes some of those rows. Shared
// memory holds the queries, one tile of keys and one of values. Each is copied while the other is in use:
//
//   copy      | keys 0 | values 0 | keys 1       | values 1 | keys 2       |
//   compute            | scores 0 | softmax, P V | scores 1 | softmax, P V |
//
// Defines: those of flash_attention.cuh; BLOCK_QUERIES; WARP_Q_TILES, the tiles of 16 queries that each warp
// has; KV_TILE_KEYS, which is one or two pages; OUTPUT_SLICES, the warps that compute the same scores and
// divide the output, where that is too large for one; LOOKS_AHEAD.
#include "flash_attention.cuh"

constexpr int WARP_QUERIES = WARP_Q_TILES * MMA_M;
constexpr int SLICE_DIM = KEY_DIM / OUTPUT_SLICES;
constexpr int THREADS = BLOCK_QUERIES / WARP_QUERIES * OUTPUT_SLICES * WARP_SIZE;
constexpr int BLOCKS_PER_SM = KEY_DIM > 128 ? 1 : 2;
constexpr int TILE_PAGES = KV_TILE_KEYS / BLOCK_TOKENS;

HOST_STRUCT(PrefillAttentionArgs);

typedef FlashAttention<WARP_Q_TILES, KV_TILE_KEYS, 2, SLICE_DIM> WarpAttention;

// Copies tiles of one KV head to shared memory. The whole block calls each function.
struct KvLoader {
    const KvCache& cache;
    const u32* page_table;
    int kv_head;
    // The keys that some row of the run sees.
    int first_key, last_key;
    u32 pages[TILE_PAGES];

    // Finds the pages of the tile that starts at this key. It is done early, to hide the table's latency.
    DEVICE void look_up_pages(int start) {
#pragma unroll
        for (int i = 0; i < TILE_PAGES; i++) {
            pages[i] = page_table[min(start + i * BLOCK_TOKENS, last_key) / BLOCK_TOKENS];
        }
    }

    DEVICE void start_copy(KvPart part, KV* tile, int start) const {
#pragma unroll
        for (int i = 0; i < TILE_PAGES; i++) {
            const int page_start = start + i * BLOCK_TOKENS;
            const CachedRows rows(cache, part, pages[i], kv_head, 0);
            KV* to = tile + i * BLOCK_TOKENS * KV_PITCH;
            rows.copy_to<BLOCK_TOKENS, THREADS>(to, first_key - page_start, last_key - page_start);
        }
        cp_async_commit();
    }
};

DEVICE void wait_for_copies() {
    cp_async_wait<0>();
    __syncthreads();
}

// A run that is shorter than the block repeats its last query.
DEVICE void start_query_copy(bf16* to, Rows<bf16> q, QueryRun run, int head) {
    constexpr int ROW_VECTORS = KEY_DIM / Q_VECTOR_LEN;
    for (int vector = threadIdx.x; vector < BLOCK_QUERIES * ROW_VECTORS; vector += THREADS) {
        const int query = vector / ROW_VECTORS;
        const int dim = vector % ROW_VECTORS * Q_VECTOR_LEN;
        cp_async(to + query * Q_PITCH + dim,
                 q[run.first_row + min(query, run.count - 1)] + head * KEY_DIM + dim);
    }
}

// Divides the warp's outputs by their rows' sums, to which an attention sink adds a term, and stores them.
DEVICE void store_outputs(const PrefillAttentionArgs& args, WarpAttention& attention, QueryRun run, int head,
                          int first_query, int first_dim) {
#pragma unroll
    for (int tile = 0; tile < WARP_Q_TILES; tile++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = first_query + tile * MMA_M + fragment_row(lane_id(), half);
            const float key_sum = warp_reduce_sum<QUAD_LANES>(attention.row_sum[tile][half]);
            const float sink = fast_exp2(args.scoring.sink(head) * LOG2_E - attention.row_max[tile][half]);
            const float sum = key_sum + sink;
            if (query >= run.count) continue;
            u32* pairs = (u32*)(args.y[run.first_row + query] + head * KEY_DIM + first_dim);
            const float inverse = 1.0f / sum;
            attention.for_each_output_pair(tile, half, [&](int pair, float first, float second) {
                pairs[pair] = to_bf16x2(first * inverse, second * inverse);
            });
        }
    }
}

// The grid's x is the head, its y the run, and its z the part of that run.
KERNEL(THREADS, BLOCKS_PER_SM) prefill_attention(const PrefillAttentionArgs args) {
    DYNAMIC_SHARED(shared);
    bf16* queries = (bf16*)shared;
    KV* keys = (KV*)(queries + BLOCK_QUERIES * Q_PITCH);
    KV* values = keys + KV_TILE_KEYS * KV_PITCH;

    // A span's last rows have the most keys, so they start first.
    QueryRun run = args.runs[gridDim.y - 1 - blockIdx.y];
    const int skipped = blockIdx.z * BLOCK_QUERIES;
    if (skipped >= run.count) return;
    run = {run.first_row + skipped, min(run.count - skipped, BLOCK_QUERIES), run.first_key};
    const Row first_row = args.rows[run.first_row];
    const KvCache& cache = args.cache;
    const int head = blockIdx.x;
    const u32 gqa_group = gridDim.x / cache.heads;
    KvLoader loader = {cache};
    loader.page_table = block_table(args.rows, first_row, cache.pool);
    loader.kv_head = head / gqa_group;
    loader.first_key = cache.window_start(first_row.position);
    const auto last_seen_by = [&](int query) {
        if (!LOOKS_AHEAD) return first_row.position + query;
        return args.rows[run.first_row + min(query, run.count - 1)].last_key;
    };
    loader.last_key = last_seen_by(run.count - 1);

    int start = loader.first_key / KV_TILE_KEYS * KV_TILE_KEYS;
    loader.look_up_pages(start);
    await_inputs();
    start_query_copy(queries, args.q, run, head);
    loader.start_copy(KEYS, keys, start);

    // This warp's rows, and its slice of their outputs.
    const int first_query = warp_id() / OUTPUT_SLICES * WARP_QUERIES;
    const int first_dim = warp_id() % OUTPUT_SLICES * SLICE_DIM;
    const int first_position = first_row.position + first_query;
    const int last_position = first_position + WARP_QUERIES - 1;
    const int last_seen = last_seen_by(first_query + WARP_QUERIES - 1);
    const auto query_at = [&](int query) { return queries + (first_query + query) * Q_PITCH; };

    WarpAttention attention;
    for (; start <= loader.last_key; start += KV_TILE_KEYS) {
        const int next_start = start + KV_TILE_KEYS;
        // A warp that has nothing to compute still takes part in the copies.
        const bool sees_tile = first_query < run.count && start <= last_seen;

        wait_for_copies();
        loader.start_copy(VALUES, values, start);
        loader.look_up_pages(next_start);
        if (sees_tile) attention.compute_scores(query_at, keys);

        wait_for_copies();
        if (next_start <= loader.last_key) loader.start_copy(KEYS, keys, next_start);
        if (!sees_tile) continue;
        const bool all_visible =
            next_start - 1 <= first_position && start >= cache.window_start(last_position);
        attention.update_softmax(args.scoring, all_visible, [&](int query, int key) {
            if (LOOKS_AHEAD) {
                const bool is_in_window = first_position + query - start - key < cache.window;
                return is_in_window && start + key <= last_seen_by(first_query + query);
            }
            // The distance to a later key wraps around, so one comparison is the causal mask and the window.
            return u32(first_position + query - start - key) < u32(cache.window);
        });
        attention.accumulate_values(values, first_dim);
    }
    start_next_kernel();
    store_outputs(args, attention, run, head, first_query, first_dim);
}
