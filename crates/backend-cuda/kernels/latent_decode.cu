// Latent attention for the rows of short spans. A job is some of one row's heads, and one split of its keys.
//
// The blocks take the jobs in turn. A row with few keys uses only its first splits, so the jobs count through
// the splits last, and those that have work are spread evenly.
//
// Defines: those of latent_attention.cuh.
#include "latent_attention.cuh"

constexpr int ROW_GROUPS = ceil_div(HEADS, QUERIES);

KERNEL(THREADS, 1) latent_decode(const LatentAttentionArgs args) {
    DYNAMIC_SHARED(shared);
    start_next_kernel();
    const int groups = args.short_row_count * ROW_GROUPS;
#pragma unroll 1
    for (int job = blockIdx.x; job < groups * args.splits.most; job += gridDim.x) {
        const int split = job / groups, listed_row = job % groups / ROW_GROUPS;
        const int row = args.short_rows ? args.short_rows[listed_row] : listed_row;
        const int position = args.rows[row].position;
        const int splits = args.splits.used(position + 1), pages = position / BLOCK_TOKENS + 1;
        if (split >= splits) continue;

        const int begin = job % ROW_GROUPS * QUERIES;
        const QueryGroup group = {row, position, begin, min(begin + QUERIES, HEADS)};
        LatentAttention attention(args, *(SharedMemory*)shared, group);
        const int first_page = split * pages / splits, end_page = (split + 1) * pages / splits;
        attention.attend(first_page, end_page, first_page < args.rows[row].span_position / BLOCK_TOKENS);
        if (!args.splits.partials) {
            attention.store_outputs();
            continue;
        }
        attention.store_partials(
            [&](int head) -> Partial& { return args.splits.of(listed_row, head, HEADS)[split]; });
    }
}
