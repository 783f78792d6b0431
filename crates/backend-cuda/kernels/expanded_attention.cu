// Latent attention for the rows of long spans, over the keys and values that expand_latents.cu has made.
//
// A block takes one head of up to BLOCK_QUERIES rows of a run, as in prefill_attention.cu, through those of
// its keys that are in the window. It leaves its results so far in `y`, with the logarithm of each one's
// weight, so that the launch for the next window can go on from there.
//
// Defines: those of flash_attention.cuh, with KEY_DIM the size of an expanded key; PLAIN_DIM, the part of
// that which is not rotary; HEAD_VALUE_DIM, which is no larger; LATENT_DIM; BLOCK_QUERIES; WARP_Q_TILES;
// KV_TILE_KEYS; BLOCKS_PER_SM.
#include "flash_attention.cuh"

constexpr int WARP_QUERIES = WARP_Q_TILES * MMA_M;
constexpr int THREADS = BLOCK_QUERIES / WARP_QUERIES * WARP_SIZE;
constexpr int ROTARY_DIM = KEY_DIM - PLAIN_DIM;

HOST_STRUCT(ExpandedWindow);
HOST_STRUCT(ExpandedAttentionArgs);

typedef FlashAttention<WARP_Q_TILES, KV_TILE_KEYS, 2, HEAD_VALUE_DIM> WarpAttention;

// Starts copying ROWS rows of DIM elements to a tile. `row_at(i)` is where row `i` starts.
template <int ROWS, int DIM, class RowAt>
DEVICE void start_copy(bf16* tile, RowAt row_at) {
    // Eight neighbouring threads keep to one row, so that their addresses differ only by constants.
    constexpr int ROW_THREADS = 8, PASS_DIM = ROW_THREADS * Q_VECTOR_LEN, PASS_ROWS = THREADS / ROW_THREADS;
    static_assert(ROWS % PASS_ROWS == 0);
    const int first_row = threadIdx.x / ROW_THREADS, first_dim = threadIdx.x % ROW_THREADS * Q_VECTOR_LEN;
#pragma unroll
    for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
        const int row = first_row + pass * PASS_ROWS;
#pragma unroll
        for (int dim = 0; dim < DIM; dim += PASS_DIM) {
            if (DIM % PASS_DIM != 0 && first_dim + dim >= DIM) break;
            cp_async(tile + row * KV_PITCH + first_dim + dim, row_at(row) + first_dim + dim);
        }
    }
    cp_async_commit();
}

DEVICE void wait_for_copies() {
    cp_async_wait<0>();
    __syncthreads();
}

// Calls `visit(tile, half, has_row, pairs, log_weight)` with the places of each result that this lane has a
// part of.
template <class Visit>
DEVICE void for_each_result(const ExpandedAttentionArgs& args, QueryRun run, int head, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * WARP_Q_TILES; i++) {
        const int query = warp_id() * WARP_QUERIES + i / 2 * MMA_M + fragment_row(lane_id(), i % 2);
        const int row = run.first_row + min(query, run.count - 1);
        u32* pairs = (u32*)(args.y[row] + head * HEAD_VALUE_DIM);
        visit(i / 2, i % 2, query < run.count, pairs, args.log_weights[row * gridDim.x + head]);
    }
}

// The earlier windows count as one key, whose value is their result and whose score gives their weight.
DEVICE void resume(const ExpandedAttentionArgs& args, WarpAttention& attention, QueryRun run, int head) {
    for_each_result(args, run, head, [&](int tile, int half, bool, const u32* pairs, float log_weight) {
        attention.row_max[tile][half] = log_weight;
        attention.row_sum[tile][half] = 1.0f / QUAD_LANES;
        attention.for_each_output_pair(tile, half, [&](int pair, float& first, float& second) {
            const auto stored = ((const Pack<bf16, 2>*)pairs)[pair];
            first = widen(stored.at[0]);
            second = widen(stored.at[1]);
        });
    });
}

DEVICE void store_results(const ExpandedAttentionArgs& args, WarpAttention& attention, QueryRun run,
                          int head) {
    for_each_result(args, run, head, [&](int tile, int half, bool has_row, u32* pairs, float& log_weight) {
        const float sum = warp_reduce_sum<QUAD_LANES>(attention.row_sum[tile][half]), inverse = 1.0f / sum;
        if (!has_row) return;
        if (lane_id() % QUAD_LANES == 0) log_weight = attention.row_max[tile][half] + log2f(sum);
        attention.for_each_output_pair(tile, half, [&](int pair, float first, float second) {
            pairs[pair] = to_bf16x2(first * inverse, second * inverse);
        });
    });
}

// The grid's x is the head, its y the run, and its z the part of that run.
KERNEL(THREADS, BLOCKS_PER_SM) expanded_attention(const ExpandedAttentionArgs args) {
    DYNAMIC_SHARED(shared);
    bf16* queries = (bf16*)shared;
    bf16* keys = queries + BLOCK_QUERIES * Q_PITCH;
    bf16* values = keys + KV_TILE_KEYS * KV_PITCH;

    // A span's last rows have the most keys, so they start first.
    QueryRun run = args.runs[gridDim.y - 1 - blockIdx.y];
    const int head = blockIdx.x, skipped = blockIdx.z * BLOCK_QUERIES;
    if (skipped >= run.count) return await_previous_kernel();
    run = {run.first_row + skipped, min(run.count - skipped, BLOCK_QUERIES), run.first_key};
    const int run_position = args.rows[run.first_row].position;

    // The position in this sequence that the window starts at, which may be before its first.
    const ExpandedWindow& window = args.window;
    const int window_start = window.first_key - run.first_key;
    const int end = min(run_position + run.count, window_start + window.len);
    int start = max(window_start, 0);
    await_previous_kernel();
    if (start >= end) return;

    const auto start_tile_copy = [&](KvPart part, int first) {
        const u64 place = (u64)head * window.len + (first - window_start);
        const bf16* from =
            part == KEYS ? window.keys + place * KEY_DIM : window.values + place * HEAD_VALUE_DIM;
        if (part == KEYS)
            start_copy<KV_TILE_KEYS, KEY_DIM>(keys, [&](int key) { return from + key * KEY_DIM; });
        if (part == VALUES)
            start_copy<KV_TILE_KEYS, HEAD_VALUE_DIM>(values,
                                                     [&](int key) { return from + key * HEAD_VALUE_DIM; });
    };
    // A run that is shorter than the block repeats its last query.
    const auto row_of = [&](int query) { return run.first_row + min(query, run.count - 1); };
    start_copy<BLOCK_QUERIES, PLAIN_DIM>(
        queries, [&](int query) { return args.q_plain[row_of(query)] + head * PLAIN_DIM; });
    start_copy<BLOCK_QUERIES, ROTARY_DIM>(queries + PLAIN_DIM, [&](int query) {
        return args.q[row_of(query)] + head * (LATENT_DIM + ROTARY_DIM) + LATENT_DIM;
    });
    start_tile_copy(KEYS, start);

    const int first_query = warp_id() * WARP_QUERIES, first_position = run_position + first_query;
    const auto query_at = [&](int query) { return queries + (first_query + query) * Q_PITCH; };
    WarpAttention attention;
    if (start > 0) resume(args, attention, run, head);
    for (; start < end; start += KV_TILE_KEYS) {
        const int next_start = start + KV_TILE_KEYS;
        // A warp that has nothing to compute still takes part in the copies.
        const bool sees_tile = first_query < run.count && start < first_position + WARP_QUERIES;

        wait_for_copies();
        start_tile_copy(VALUES, start);
        if (sees_tile) attention.compute_scores(query_at, keys);

        wait_for_copies();
        if (next_start < end) start_tile_copy(KEYS, next_start);
        if (!sees_tile) continue;
        attention.update_softmax(args.scoring, next_start - 1 <= first_position,
                                 [&](int query, int key) { return start + key <= first_position + query; });
        attention.accumulate_values(values);
    }
    store_results(args, attention, run, head);
}
