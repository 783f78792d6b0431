// What the kernels of bidirectional attention share: which queries a block takes, and which keys they see.
//
// The grid's x is a short span or a run of a long one, its y the head, and its z a part of that run.
//
// Defines: HEAD_DIM; Q, K, V and Y, the types; BLOCK_QUERIES; QUERY_RUN; HAS_BIAS.
#ifndef BIDIRECTIONAL_CUH
#define BIDIRECTIONAL_CUH
#include "step.cuh"

HOST_STRUCT(BidirectionalArgs);

// All of these are rows of the step. A block whose part of the run is empty has no queries.
struct QueryBlock {
    int first_query, last_query;
    // The keys that some query of the block sees.
    int first_key, last_key;
    int head, kv_head;

    DEVICE explicit QueryBlock(const BidirectionalArgs& args) {
        const int run_start = args.spans.first_row(blockIdx.x);
        const Row row = args.rows[run_start];
        const int text_start = run_start - (row.position - row.span_position);
        const int text_end = text_start + row.span_rows;
        first_query = run_start + blockIdx.z * BLOCK_QUERIES;
        last_query = min(min(first_query + BLOCK_QUERIES, run_start + QUERY_RUN), text_end) - 1;
        first_key = max(text_start, first_query - args.radius);
        last_key = min(text_end - 1, last_query + args.radius);
        head = blockIdx.y;
        kv_head = head / (args.q.width / args.k.width);
    }

    DEVICE bool is_empty() const {
        return last_query < first_query;
    }

    // `key` is no earlier than the block's first.
    DEVICE bool sees(const BidirectionalArgs& args, int query, int key) const {
        return key <= last_key && key - query <= args.radius && query - key <= args.radius;
    }

    // What the softmax takes for a dot product.
    DEVICE float score(const BidirectionalArgs& args, float dot, int query, int key) const {
        if (!HAS_BIAS) return dot * args.scale;
        const int reach = args.bias_reach;
        const int distance = min(max(key - query, -reach), reach);
        return fmaf(dot, args.scale, args.bias[head * (2 * reach + 1) + reach + distance]);
    }
};
#endif
