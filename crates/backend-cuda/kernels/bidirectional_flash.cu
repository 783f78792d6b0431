// Attention among the rows of each span, in both directions, on the tensor cores.
//
// A block takes one head of up to BLOCK_QUERIES rows, and each warp takes WARP_TILES * 16 of those. It reads
// the keys and values where the projection left them. Shared memory holds the queries, one tile of keys and
// one of values, and each tile is copied while the other is in use, as in prefill_attention.cu.
//
// In shared memory, a head is padded with zeros from HEAD_DIM to KEY_DIM, which is whole steps of an `mma`.
//
// Defines: those of bidirectional.cuh and flash_attention.cuh; KV_TILE_KEYS; WARP_TILES.
#include "bidirectional.cuh"
#include "flash_attention.cuh"

constexpr int WARP_QUERIES = WARP_TILES * MMA_M;
constexpr int THREADS = BLOCK_QUERIES / WARP_QUERIES * WARP_SIZE;

// Starts copying one head of ROWS rows from `first` on. Those past `last` become zero.
template <int ROWS>
DEVICE void start_copy(bf16* tile, Rows<bf16> from, int head, int first, int last) {
    constexpr int ROW_VECTORS = KEY_DIM / Q_VECTOR_LEN;
#pragma unroll
    for (int vector = threadIdx.x; vector < ROWS * ROW_VECTORS; vector += THREADS) {
        const int row = vector / ROW_VECTORS, dim = vector % ROW_VECTORS * Q_VECTOR_LEN;
        const bool is_padding = HEAD_DIM < KEY_DIM && dim >= HEAD_DIM;
        const bf16* source = from[min(first + row, last)] + head * HEAD_DIM + (is_padding ? 0 : dim);
        cp_async(tile + row * Q_PITCH + dim, source, first + row <= last && !is_padding);
    }
    cp_async_commit();
}

DEVICE void wait_for_copies() {
    cp_async_wait<0>();
    __syncthreads();
}

KERNEL(THREADS) bidirectional_flash(const BidirectionalArgs args) {
    DYNAMIC_SHARED(shared);
    bf16* queries = (bf16*)shared;
    bf16* keys = queries + BLOCK_QUERIES * Q_PITCH;
    bf16* values = keys + KV_TILE_KEYS * KV_PITCH;

    const QueryBlock block(args);
    if (block.is_empty()) return;
    await_inputs();
    start_copy<BLOCK_QUERIES>(queries, args.q, block.head, block.first_query, block.last_query);
    start_copy<KV_TILE_KEYS>(keys, args.k, block.kv_head, block.first_key, block.last_key);

    const int first_query = block.first_query + warp_id() * WARP_QUERIES;
    const auto query_at = [&](int query) { return queries + (warp_id() * WARP_QUERIES + query) * Q_PITCH; };
    // A warp that has no queries still takes part in the copies.
    const bool has_queries = first_query <= block.last_query;
    // With a bias, the scores are scaled before it is added.
    const Scoring scoring = {nullptr, HAS_BIAS ? 1.0f : args.scale, 0.0f};

    FlashAttention<WARP_TILES, KV_TILE_KEYS, 2> attention;
    for (int start = block.first_key; start <= block.last_key; start += KV_TILE_KEYS) {
        const int next_start = start + KV_TILE_KEYS;
        wait_for_copies();
        start_copy<KV_TILE_KEYS>(values, args.v, block.kv_head, start, block.last_key);
        if (has_queries) attention.compute_scores(query_at, keys);

        wait_for_copies();
        if (next_start <= block.last_key) {
            start_copy<KV_TILE_KEYS>(keys, args.k, block.kv_head, next_start, block.last_key);
        }
        if (!has_queries) continue;
        if (HAS_BIAS) {
            attention.for_each_score([&](float& score, int query, int key) {
                score = block.score(args, score, first_query + query, start + key);
            });
        }
        const bool all_visible = block.sees(args, first_query, next_start - 1) &&
                                 block.sees(args, first_query + WARP_QUERIES - 1, start);
        attention.update_softmax(scoring, all_visible, [&](int query, int key) {
            return block.sees(args, first_query + query, start + key);
        });
        attention.accumulate_values(values);
    }
    start_next_kernel();

#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = first_query + tile * MMA_M + fragment_row(lane_id(), half);
            const float inverse = 1.0f / warp_reduce_sum<QUAD_LANES>(attention.row_sum[tile][half]);
            if (query > block.last_query) continue;
            u32* pairs = (u32*)(args.y[query] + block.head * HEAD_DIM);
            attention.for_each_output_pair(tile, half, [&](int pair, float first, float second) {
                if (2 * pair < HEAD_DIM) pairs[pair] = to_bf16x2(first * inverse, second * inverse);
            });
        }
    }
}
