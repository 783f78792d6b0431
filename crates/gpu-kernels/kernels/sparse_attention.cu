// Attention over the groups of tokens that an indexer chose, and over the latest tokens.
//
// A block takes one head of one row. Its warps take the visible entries in turn, each with an online softmax
// and with every 32nd element of a head in one lane, and their results are merged at the end.
//
// Defines: Q, Y and CACHE, the types; KEY_DIM, VALUE_DIM, OWN_VALUE_DIM and SHARED_DIM; POOLED, if a group is
// one entry in the cache's second head rather than all its tokens; WARPS.
#include "step.cuh"

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;
HOST_STRUCT(SparseAttentionArgs);

constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int LANE_KEYS = ceil_div(KEY_DIM, WARP_SIZE), LANE_VALUES = ceil_div(VALUE_DIM, WARP_SIZE);

struct Entry {
    int position, kv_head;
};

// The entries that a query sees: those of its groups, and then the latest tokens.
struct VisibleEntries {
    // Null if it sees every whole group.
    const u32* chosen;
    int period, kv_head, of_groups, first_latest, count;

    DEVICE VisibleEntries(const SparseAttentionArgs& args, int position)
        : chosen(args.chosen.data ? args.chosen[blockIdx.x] : nullptr),
          period(args.period),
          kv_head(blockIdx.y * args.cache.heads / gridDim.y) {
        const int end = position + 1, whole_groups = end / period;
        of_groups = (chosen ? min(whole_groups, args.chosen.width) : whole_groups) * (POOLED ? 1 : period);
        first_latest = POOLED ? max(end - args.window, 0) : whole_groups * period;
        count = of_groups + end - first_latest;
    }

    DEVICE Entry operator[](int i) const {
        if (i >= of_groups) return {first_latest + i - of_groups, POOLED ? 0 : kv_head};
        const int rank = POOLED ? i : i / period;
        const int start = (chosen ? chosen[rank] : rank) * period;
        return POOLED ? Entry{start + period - 1, 1} : Entry{start + i % period, kv_head};
    }
};

struct WarpResult {
    float max, total, sums[LANE_VALUES * WARP_SIZE];
};

DEVICE void attend(const SparseAttentionArgs& args, WarpResult& result) {
    const Row row = args.rows[blockIdx.x];
    const u32* blocks = block_table(args.rows, row, args.cache.pool);
    const VisibleEntries entries(args, row.position);
    float query[LANE_KEYS], sums[LANE_VALUES] = {}, greatest = NO_SCORE, total = 0;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        const int dim = i * WARP_SIZE + lane_id();
        query[i] = dim < KEY_DIM ? widen(args.q[blockIdx.x][blockIdx.y * KEY_DIM + dim]) : 0.0f;
    }

    for (int index = warp_id(); index < entries.count; index += WARPS) {
        const Entry entry = entries[index];
        const u32 block = blocks[entry.position / BLOCK_TOKENS];
        float dot = 0;
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
            const int dim = min(i * WARP_SIZE + lane_id(), KEY_DIM - 1);
            dot = fmaf(query[i],
                       args.cache.key_element<SHARED_DIM>(block, entry.kv_head, entry.position, dim), dot);
        }
        const float score = args.scoring(warp_reduce_sum(dot)), new_greatest = fmaxf(greatest, score);
        const float old_share = expf(greatest - new_greatest), share = expf(score - new_greatest);
        greatest = new_greatest;
        total = fmaf(total, old_share, share);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++) {
            const int dim = min(i * WARP_SIZE + lane_id(), VALUE_DIM - 1);
            const float value = args.cache.value_element(block, entry.kv_head, entry.position, dim);
            sums[i] = fmaf(sums[i], old_share, share * value);
        }
    }

    if (lane_id() == 0) {
        result.max = greatest;
        result.total = total;
    }
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) {
        result.sums[i * WARP_SIZE + lane_id()] = sums[i];
    }
}

// The grid is rows, and query heads.
KERNEL(THREADS) sparse_attention(SparseAttentionArgs args) {
    __shared__ WarpResult results[WARPS];
    await_previous_kernel();
    attend(args, results[warp_id()]);
    __syncthreads();

    const float sink = args.scoring.sink(blockIdx.y);
    float greatest = sink;
    for (const WarpResult& result : results) {
        greatest = fmaxf(greatest, result.max);
    }
    for (int dim = threadIdx.x; dim < VALUE_DIM; dim += THREADS) {
        float total = expf(sink - greatest), sum = 0;
        for (const WarpResult& result : results) {
            const float share = expf(result.max - greatest);
            total = fmaf(share, result.total, total);
            sum = fmaf(share, result.sums[dim], sum);
        }
        assign(args.y[blockIdx.x][blockIdx.y * VALUE_DIM + dim], sum / total);
    }
}
