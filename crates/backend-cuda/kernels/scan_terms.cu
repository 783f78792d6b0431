// Computes the terms of the chunked scan that don't depend on the state, for one head of one chunk.
//
// Defines: those of scan_chunks.cuh.
#include "scan_chunks.cuh"

struct SharedMemory {
    TokenTile<STATE_DIM> b, c;
    Decays decays;
    float time_step[CHUNK_TOKENS];

    // What is left at token `to` of the input of token `from`.
    DEVICE float weight(int from, int to) const {
        return decays.between(from, to) * time_step[from];
    }
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// The grid is heads, runs, and the chunks of a run.
KERNEL(COPYING_THREADS) scan_terms(const ChunkedScanArgs launch) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    const ScanArgs& args = launch.scan;
    const Chunk chunk = Chunk::of_run(launch.runs[blockIdx.y], blockIdx.z);
    if (chunk.count <= 0) return;
    const int head_index = blockIdx.x;
    const ScanHead head(args, head_index, args.rows[chunk.first_row].slot);
    await_previous_kernel();

    memory.b.start_copy(args.b, chunk, head.group_start);
    memory.c.start_copy(args.c, chunk, head.group_start);
    if (warp_id() == 0) {
        memory.decays.compute(chunk, [&](int token) {
            memory.time_step[token] = head.time_step(widen(args.dt[chunk.row(token)][head_index]));
            return memory.time_step[token] * head.log_decay_rate;
        });
    }
    wait_for_own_copies();
    __syncthreads();

    for_each_causal_product(memory.c, memory.b, [&](int to, int from, const float* products) {
        const u32 pair =
            to_bf16x2(products[0] * memory.weight(from, to), products[1] * memory.weight(from + 1, to));
        if (chunk.has(to)) *(u32*)(launch.terms.matrices[chunk.row(to)] + head_index * TERMS + from) = pair;
    });
    const int token = threadIdx.x;
    if (!chunk.has(token)) return;
    TokenFactors factors = {};
    factors.query_recall = memory.decays.from_start(token);
    factors.carry = memory.weight(token, LAST_TOKEN);
    factors.chunk_decay = memory.decays.from_start(LAST_TOKEN);
    launch.terms.factors[chunk.row(token)][head_index] = factors;
}
