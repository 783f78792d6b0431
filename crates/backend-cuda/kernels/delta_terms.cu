// Computes the terms of the chunked delta rule that don't depend on the state, for one head of one chunk.
//
// Defines: those of delta_chunks.cuh.
#include "delta_chunks.cuh"

static_assert(COPYING_THREADS == 2 * CHUNK_TOKENS, "each half of the block has a thread for every token");

struct SharedMemory {
    TokenTile<KEY_DIM> q, k;
    // The transpose of A. The padding spreads a C fragment over the banks.
    float overlaps[CHUNK_TOKENS][CHUNK_TOKENS + 4];
    Decays decays;
    float beta[CHUNK_TOKENS], q_factor[CHUNK_TOKENS], k_factor[CHUNK_TOKENS];

    // What the key of token `from` is multiplied by, as token `to` meets it.
    DEVICE float key_weight(int from, int to) const {
        return decays.between(from, to) * k_factor[from];
    }
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

DEVICE float sum_of_squares(const bf16* row) {
    float squares = 0;
#pragma unroll
    for (int first = 0; first < KEY_DIM; first += VECTOR_LEN) {
        const auto vector = *(const Pack<bf16, VECTOR_LEN>*)(row + first);
#pragma unroll
        for (const bf16 element : vector.at) {
            squares = fmaf(widen(element), widen(element), squares);
        }
    }
    return squares;
}

DEVICE void find_overlaps(SharedMemory& memory) {
    for_each_causal_product(memory.k, memory.k, [&](int to, int from, const float* products) {
        const float factor = memory.beta[to] * memory.k_factor[to];
        memory.overlaps[from][to] = products[0] * factor * memory.key_weight(from, to);
        memory.overlaps[from + 1][to] = products[1] * factor * memory.key_weight(from + 1, to);
    });
}

DEVICE void store_mixing(Rows<bf16> matrices, Chunk chunk, int head, const SharedMemory& memory) {
    for_each_causal_product(memory.q, memory.k, [&](int to, int from, const float* products) {
        const u32 pair = to_bf16x2(products[0] * memory.q_factor[to] * memory.key_weight(from, to),
                                   products[1] * memory.q_factor[to] * memory.key_weight(from + 1, to));
        if (chunk.has(to)) *(u32*)(matrices[chunk.row(to)] + head * TERMS + M_START + from) = pair;
    });
}

// Computes one column of T by forward substitution. This is in f32, because keys that are much alike make
// its sums cancel.
DEVICE void solve_column(Rows<bf16> matrices, Chunk chunk, int head, const SharedMemory& memory, int column) {
    float solution[CHUNK_TOKENS];
#pragma unroll
    for (int token = 0; token < CHUNK_TOKENS; token++) {
        solution[token] = token == column ? memory.beta[column] : 0.0f;
    }
    bf16* stored = matrices[chunk.first_row] + head * TERMS + T_START + column;
#pragma unroll
    for (int from = 0; from < CHUNK_TOKENS; from++) {
#pragma unroll
        for (int to = from + 1; to < CHUNK_TOKENS; to++) {
            solution[to] = fmaf(-memory.overlaps[from][to], solution[from], solution[to]);
        }
        if (chunk.has(from)) assign(stored[from * matrices.stride], solution[from]);
    }
}

DEVICE TokenFactors factors_of(const SharedMemory& memory, int token) {
    TokenFactors factors;
    factors.query_recall = memory.decays.from_start(token) * memory.q_factor[token];
    factors.key_recall = memory.decays.from_start(token) * memory.k_factor[token];
    factors.carry = memory.key_weight(token, LAST_TOKEN);
    factors.chunk_decay = memory.decays.from_start(LAST_TOKEN);
    return factors;
}

// The grid is heads, runs, and the chunks of a run.
KERNEL(COPYING_THREADS) delta_terms(const ChunkedDeltaRuleArgs launch) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    const DeltaRuleArgs& args = launch.rule;
    const Chunk chunk = Chunk::of_run(launch.runs[blockIdx.y], blockIdx.z);
    if (chunk.count <= 0) return;
    const int head_index = blockIdx.x;
    const DeltaHead head(args, head_index, args.rows[chunk.first_row].slot);
    await_previous_kernel();

    const int token = threadIdx.x % CHUNK_TOKENS;
    const bool is_first_half = threadIdx.x < CHUNK_TOKENS;
    memory.q.start_copy(args.q, chunk, head.key_start);
    memory.k.start_copy(args.k, chunk, head.key_start);
    if (warp_id() == 0) {
        memory.decays.compute(chunk,
                              [&](int i) { return head.log_decay(widen(args.a[chunk.row(i)][head_index])); });
    } else if (!is_first_half) {
        memory.beta[token] = sigmoid(widen(args.b[chunk.row(token)][head_index]));
    }
    wait_for_own_copies();
    __syncthreads();

    if (is_first_half) {
        memory.q_factor[token] = query_factor(sum_of_squares(memory.q.at[token]));
    } else {
        memory.k_factor[token] = key_factor(sum_of_squares(memory.k.at[token]));
    }
    __syncthreads();
    find_overlaps(memory);
    store_mixing(launch.terms.matrices, chunk, head_index, memory);
    __syncthreads();
    if (is_first_half) {
        solve_column(launch.terms.matrices, chunk, head_index, memory, token);
    } else if (chunk.has(token)) {
        launch.terms.factors[chunk.row(token)][head_index] = factors_of(memory, token);
    }
}
