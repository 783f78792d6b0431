// Latent attention for the rows of long spans. A block takes some of a run's queries through all their keys.
//
// Defines: those of latent_attention.cuh.
#include "latent_attention.cuh"

// The grid is groups of queries, and runs. A span's last rows have the most keys, so they start first.
KERNEL(THREADS, 1) latent_prefill(const __grid_constant__ LatentAttentionArgs args) {
    DYNAMIC_SHARED(shared);
    const QueryRun run = args.runs[gridDim.y - 1 - blockIdx.y];
    const int begin = (gridDim.x - 1 - blockIdx.x) * QUERIES, end = min(begin + QUERIES, run.count * HEADS);
    if (begin >= end) return;

    const QueryGroup group = {run.first_row, args.rows[run.first_row].position, begin, end};
    LatentAttention attention(args, *(SharedMemory*)shared, group);
    attention.attend(0, group.position(QUERIES - 1) / BLOCK_TOKENS + 1, false);
    start_next_kernel();
    attention.store_outputs();
}
