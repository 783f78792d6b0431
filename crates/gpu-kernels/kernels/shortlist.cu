// Logits for a shortlist of the vocabulary. Every other token gets `unlisted`.
//
// Defines: THREADS.
#include "common.cuh"

HOST_STRUCT(ShortlistArgs);

// The grid is rows, and runs of tokens. The table has the index of each token's logit, or -1.
KERNEL(THREADS) expand_logits(ShortlistArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x, token = blockIdx.y * THREADS + threadIdx.x;
    if (token >= args.y.width) return;
    const int source = args.table[token];
    args.y[row][token] = source < 0 ? args.unlisted : args.logits[row][source];
}

// The grid is rows and clusters. The table has the tokens of each cluster in turn.
KERNEL(THREADS) top_clusters(ShortlistArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x, cluster = blockIdx.y;
    const float* scores = args.scores[row];
    float better = 0;
    for (int other = threadIdx.x; other < args.scores.width; other += THREADS) {
        better += scores[other] > scores[cluster] || (scores[other] == scores[cluster] && other < cluster);
    }
    const bool is_listed = block_reduce_sum(better) < args.top_k;

    const int cluster_tokens = args.y.width / args.scores.width;
    for (int i = threadIdx.x; i < cluster_tokens; i += THREADS) {
        const int token = args.table[cluster * cluster_tokens + i];
        args.y[row][token] = is_listed ? args.logits[row][token] : args.unlisted;
    }
}
