// Computes the terms of the chunked delta rule that don't depend on the state. A block takes one head of one
// chunk, and each warp takes 16 of its tokens.
//
// Defines: those of delta_chunks.cuh.
#include "delta_chunks.cuh"

static_assert(THREADS == TOKEN_TILES * WARP_SIZE && THREADS == 2 * CHUNK_TOKENS);

struct SharedMemory {
    TokenTile<KEY_DIM> q, k;
    // The transpose of A. The padding spreads a C fragment over the banks.
    float overlaps[CHUNK_TOKENS][CHUNK_TOKENS + 4];
    float log_decay[CHUNK_TOKENS], beta[CHUNK_TOKENS], q_factor[CHUNK_TOKENS], k_factor[CHUNK_TOKENS];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

struct Chunk {
    int first_row, count, head;

    DEVICE bf16* terms(const ChunkedDeltaRuleArgs& launch, int token) const {
        return launch.terms[first_row + token] + head * TERMS;
    }
};

// One warp calls this. The tokens past the chunk's end leave the state as it is.
DEVICE void find_gates(const DeltaRuleArgs& args, const DeltaHead& head, Chunk chunk, SharedMemory& memory) {
    RunningSum log_decay;
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; i++) {
        const int token = i * WARP_SIZE + lane_id();
        const int row = chunk.first_row + min(token, chunk.count - 1);
        const float own_log_decay = head.log_decay(widen(args.a[row][chunk.head]));
        memory.log_decay[token] = log_decay.add(token < chunk.count ? own_log_decay : 0.0f);
        memory.beta[token] = sigmoid(widen(args.b[row][chunk.head]));
    }
}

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

// Computes this warp's rows of A and of M.
DEVICE void find_overlaps(const ChunkedDeltaRuleArgs& launch, Chunk chunk, SharedMemory& memory) {
    const int tile = warp_id();
#pragma unroll 1
    for (int source = 0; source <= tile; source++) {
        float key_products[2][C_REGISTERS] = {}, query_products[2][C_REGISTERS] = {};
#pragma unroll
        for (int dim = 0; dim < KEY_DIM; dim += MMA_K) {
            u32 k[A_REGISTERS], q[A_REGISTERS];
            memory.k.load(k, tile * MMA_M, dim);
            memory.q.load(q, tile * MMA_M, dim);
            memory.k.multiply_transposed(key_products, k, source * MMA_M, dim);
            memory.k.multiply_transposed(query_products, q, source * MMA_M, dim);
        }
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            const int n = pair / 2, half = pair % 2;
            const int to = tile * MMA_M + fragment_row(lane_id(), half);
            const int first = source * MMA_M + n * MMA_N + c_column(lane_id(), 0);
            float mixing[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int from = first + i;
                const float decay = from <= to ? __expf(memory.log_decay[to] - memory.log_decay[from]) : 0.0f;
                const float weight = decay * memory.k_factor[from];
                memory.overlaps[from][to] =
                    key_products[n][2 * half + i] * weight * memory.k_factor[to] * memory.beta[to];
                mixing[i] = query_products[n][2 * half + i] * weight * memory.q_factor[to];
            }
            if (to >= chunk.count) continue;
            *(u32*)(chunk.terms(launch, to) + M_START + first) = to_bf16x2(mixing[0], mixing[1]);
        }
    }
}

// Computes one column of T by forward substitution. This is in f32, because keys that are much alike make
// its sums cancel.
DEVICE void solve_column(const ChunkedDeltaRuleArgs& launch, Chunk chunk, const SharedMemory& memory,
                         int column) {
    float solution[CHUNK_TOKENS];
#pragma unroll
    for (int token = 0; token < CHUNK_TOKENS; token++) {
        solution[token] = token == column ? memory.beta[column] : 0.0f;
    }
#pragma unroll
    for (int from = 0; from < CHUNK_TOKENS; from++) {
#pragma unroll
        for (int to = from + 1; to < CHUNK_TOKENS; to++) {
            solution[to] = fmaf(-memory.overlaps[from][to], solution[from], solution[to]);
        }
        if (from < chunk.count) assign(chunk.terms(launch, from)[T_START + column], solution[from]);
    }
}

DEVICE TokenFactors factors_of(const SharedMemory& memory, int token) {
    const float log_decay = memory.log_decay[token], chunk_log_decay = memory.log_decay[CHUNK_TOKENS - 1];
    return {
        __expf(log_decay) * memory.k_factor[token],
        __expf(log_decay) * memory.q_factor[token],
        __expf(chunk_log_decay - log_decay) * memory.k_factor[token],
        __expf(chunk_log_decay),
    };
}

// The grid is heads, runs, and the chunks of a run.
KERNEL(THREADS) solve_chunks(const ChunkedDeltaRuleArgs launch) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    const DeltaRuleArgs& args = launch.rule;
    const QueryRun run = launch.runs[blockIdx.y];
    const int skipped = blockIdx.z * CHUNK_TOKENS;
    const Chunk chunk = {run.first_row + skipped, min(run.count - skipped, CHUNK_TOKENS), int(blockIdx.x)};
    const DeltaHead head(args, chunk.head, args.rows[run.first_row].slot);
    await_previous_kernel();
    if (chunk.count <= 0) return;

    memory.q.start_copy(args.q, chunk.first_row, head.key_start, chunk.count);
    memory.k.start_copy(args.k, chunk.first_row, head.key_start, chunk.count);
    if (warp_id() == 0) find_gates(args, head, chunk, memory);
    wait_for_copies();

    // The block's two halves each have a thread for every token.
    const int token = threadIdx.x % CHUNK_TOKENS;
    const bool is_first_half = threadIdx.x < CHUNK_TOKENS;
    if (is_first_half) {
        memory.q_factor[token] = query_factor(sum_of_squares(memory.q.at[token]));
    } else {
        memory.k_factor[token] = key_factor(sum_of_squares(memory.k.at[token]));
    }
    __syncthreads();
    find_overlaps(launch, chunk, memory);
    __syncthreads();
    if (is_first_half) {
        solve_column(launch, chunk, memory, token);
    } else if (token < chunk.count) {
        launch.factors[chunk.first_row + token][chunk.head] = factors_of(memory, token);
    }
}
