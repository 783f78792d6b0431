// Chooses the TOP_K groups of tokens whose keys suit a row's queries best, as in DeepSeek-V3.2:
// https://arxiv.org/abs/2512.02556
//
// A block takes a row, and keeps a list of candidates in the order of the sequence. It appends a batch of
// groups, drops all but the best TOP_K, and goes on to the next batch. So a row of any length needs no more
// memory than that list.
//
// Defines: Q, W and CACHE, the types; KEY_DIM, OWN_VALUE_DIM and SHARED_DIM; TOP_K; THREADS.
#include "step.cuh"

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;
HOST_STRUCT(IndexerArgs);

constexpr int BATCH = 4 * THREADS;
// The neighbouring candidates that one thread looks after.
constexpr int EACH = ceil_div(TOP_K + BATCH, THREADS);

struct Candidate {
    // The sort key of its score. Zero is for a place with no candidate.
    u32 key, group;
};

DEVICE Candidate score_group(const IndexerArgs& args, const Row& row, int group) {
    const int position = (group + 1) * args.period - 1;
    const u32 block = block_table(args.rows, row, args.cache.pool)[position / BLOCK_TOKENS];
    float score = 0;
    for (int head = 0; head < args.q.width / KEY_DIM; head++) {
        const Q* query = args.q[blockIdx.x] + head * KEY_DIM;
        float dot = 0;
        for (int i = 0; i < KEY_DIM; i++) {
            dot = fmaf(widen(query[i]), args.cache.key_element<SHARED_DIM>(block, 0, position, i), dot);
        }
        score =
            fmaf(fmaxf(dot, 0.0f), args.weights.data ? widen(args.weights[blockIdx.x][head]) : 1.0f, score);
    }
    return {max(sort_key(score), 1u), u32(group)};
}

DEVICE int count_from(const Candidate (&own)[EACH], u64 least_key) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        count += own[i].key >= least_key;
    }
    return count;
}

// Keeps the best TOP_K of the first `count` candidates, in their order. The whole block calls this.
DEVICE void keep_best(Candidate* list, int count) {
    __shared__ int better_counts[THREADS], tied_counts[THREADS];
    Candidate own[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int place = threadIdx.x * EACH + i;
        own[i] = place < count ? list[place] : Candidate{0, 0};
    }

    // This finds the key of the worst that is kept, from its highest bit down.
    u32 threshold = 0;
    for (u32 bit = 1u << 31; bit > 0; bit /= 2) {
        if (block_reduce_sum(count_from(own, threshold | bit)) >= TOP_K) threshold |= bit;
    }
    const int own_better = count_from(own, u64(threshold) + 1);
    better_counts[threadIdx.x] = own_better;
    tied_counts[threadIdx.x] = count_from(own, threshold) - own_better;
    __syncthreads();

    // The earliest of those that tie with it fill the places that the better ones leave.
    int tie_places = TOP_K, better_before = 0, tied_before = 0;
    for (int thread = 0; thread < THREADS; thread++) {
        tie_places -= better_counts[thread];
        if (thread < threadIdx.x) better_before += better_counts[thread];
        if (thread < threadIdx.x) tied_before += tied_counts[thread];
    }
    int place = better_before + min(tied_before, tie_places);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (own[i].key > threshold || (own[i].key == threshold && tied_before++ < tie_places))
            list[place++] = own[i];
    }
    __syncthreads();
}

KERNEL(THREADS) indexer(IndexerArgs args) {
    __shared__ Candidate list[TOP_K + BATCH];
    await_previous_kernel();
    const Row row = args.rows[blockIdx.x];
    const int groups = (row.position + 1) / args.period;
    const bool takes_all = groups <= TOP_K;
    for (int first = 0; first < groups && !takes_all; first += BATCH) {
        const int kept = min(first, TOP_K), added = min(groups - first, BATCH);
        for (int i = threadIdx.x; i < added; i += THREADS) {
            list[kept + i] = score_group(args, row, first + i);
        }
        __syncthreads();
        if (kept + added > TOP_K) keep_best(list, kept + added);
    }
    for (int i = threadIdx.x; i < min(groups, TOP_K); i += THREADS) {
        args.chosen[blockIdx.x][i] = takes_all ? i : list[i].group;
    }
}
