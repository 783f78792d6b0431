// Takes the gated delta rule through a long span, one chunk after another.
//
// A block takes some channels of one head, and each warp takes 16 of those. A warp computes the transposes of
// D and Y, whose rows are channels as those of S are. So each result is already the A operand of the next
// product (see flash_attention.cuh), and never leaves its lane. Each tile is copied while others are in use:
//
//   copy      | K 0, Q 0 | V 0, terms 0, K 1 | Q 1        | V 1, terms 1, K 2 | Q 2        |
//   compute              | S K^T and S Q^T   | D, Y and S | S K^T and S Q^T   | D, Y and S |
//
// Defines: those of delta_chunks.cuh.
#include "delta_chunks.cuh"

constexpr int BLOCK_CHANNELS = THREADS / WARP_SIZE * MMA_M;
constexpr int HEAD_BLOCKS = VALUE_DIM / BLOCK_CHANNELS;

struct SharedMemory {
    TokenTile<KEY_DIM> k[2], q;
    TokenTile<BLOCK_CHANNELS> v;
    TokenTile<TERMS> terms;
    TokenFactors factors[CHUNK_TOKENS];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

typedef StateRows<KEY_DIM> State;

// Rounds two neighbouring C fragments to an A operand.
DEVICE void to_operand(u32 (&a)[A_REGISTERS], const float (*c)[C_REGISTERS]) {
#pragma unroll
    for (int i = 0; i < A_REGISTERS; i++) {
        const float* pair = c[i / 2] + i % 2 * 2;
        a[i] = to_bf16x2(pair[0], pair[1]);
    }
}

// This warp's 16 channels of a matrix that has a column for each of a chunk's tokens, as C fragments.
struct ByToken {
    static constexpr int FRAGMENTS = CHUNK_TOKENS / MMA_N;
    float at[FRAGMENTS][C_REGISTERS] = {};

    // Multiplies each column by one of its token's factors.
    DEVICE void scale(const SharedMemory& memory, float TokenFactors::* factor) {
#pragma unroll
        for (int n = 0; n < FRAGMENTS; n++) {
#pragma unroll
            for (int i = 0; i < C_REGISTERS; i++) {
                at[n][i] *= memory.factors[n * MMA_N + c_column(lane_id(), i)].*factor;
            }
        }
    }

    // Adds `other` times the transpose of T or of M, which are lower triangular.
    DEVICE void add_product(const ByToken& other, const SharedMemory& memory, int terms_start) {
#pragma unroll
        for (int source = 0; source < TOKEN_TILES; source++) {
            u32 a[A_REGISTERS];
            to_operand(a, other.at + 2 * source);
#pragma unroll
            for (int tile = source; tile < TOKEN_TILES; tile++) {
                memory.terms.multiply_transposed(at + 2 * tile, a, tile * MMA_M,
                                                 terms_start + source * MMA_K);
            }
        }
    }

    // Becomes the transpose of V, less itself.
    DEVICE void subtract_from_values(const SharedMemory& memory) {
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++) {
            Pack<bf16, 2> values[LDMATRIX_COUNT];
            u32 words[LDMATRIX_COUNT];
            memory.v.load_by_token(words, tile * MMA_M, warp_id() * MMA_M);
            memcpy(values, words, sizeof(values));
#pragma unroll
            for (int element = 0; element < 2 * C_REGISTERS; element++) {
                const int n = element / C_REGISTERS, i = element % C_REGISTERS;
                float& own = at[2 * tile + n][i];
                own = widen(values[n + 2 * c_half(i)].at[i % 2]) - own;
            }
        }
    }

    // Stores the first `count` columns as rows.
    DEVICE void store(Rows<bf16> y, int first_row, int first_channel, int count) const {
#pragma unroll
        for (int n = 0; n < FRAGMENTS; n++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const u32 channels = transposed(to_bf16x2(at[n][2 * half], at[n][2 * half + 1]));
                const int token = n * MMA_N + fragment_row(lane_id(), 0);
                const int channel = first_channel + half * HALF_ROWS + c_column(lane_id(), 0);
                if (token < count) *(u32*)(y[first_row + token] + channel) = channels;
            }
        }
    }
};

// Computes S K^T and S Q^T.
DEVICE void recall_state(const State& state, const TokenTile<KEY_DIM>& k, const TokenTile<KEY_DIM>& q,
                         ByToken& by_keys, ByToken& by_queries) {
#pragma unroll
    for (int step = 0; step < KEY_DIM / MMA_K; step++) {
        u32 a[A_REGISTERS];
        to_operand(a, state.at + 2 * step);
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++) {
            k.multiply_transposed(by_keys.at + 2 * tile, a, tile * MMA_M, step * MMA_K);
            q.multiply_transposed(by_queries.at + 2 * tile, a, tile * MMA_M, step * MMA_K);
        }
    }
}

// Brings S to the end of the chunk.
DEVICE void advance_state(State& state, ByToken& deltas, const TokenTile<KEY_DIM>& k,
                          const SharedMemory& memory) {
    state.scale(memory.factors[0].chunk_decay);
    deltas.scale(memory, &TokenFactors::carry);
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; tile++) {
        u32 a[A_REGISTERS];
        to_operand(a, deltas.at + 2 * tile);
        state.add_product(a, k, tile * MMA_K);
    }
}

DEVICE void start_terms_copy(const ChunkedDeltaRuleArgs& launch, SharedMemory& memory, int head,
                             int first_row, int count) {
    memory.terms.start_copy(launch.terms, first_row, head * TERMS, count);
    for (int token = threadIdx.x; token < CHUNK_TOKENS; token += THREADS) {
        cp_async(&memory.factors[token], launch.factors[first_row + min(token, count - 1)] + head,
                 token < count);
    }
}

// The grid is runs of channels, and runs of rows. Only the blocks of a span's first run have work.
KERNEL(THREADS) chunked_delta_rule(const ChunkedDeltaRuleArgs launch) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    const DeltaRuleArgs& args = launch.rule;
    const int first_row = launch.runs[blockIdx.y].first_row;
    const Row row = args.rows[first_row];
    if (row.position != row.span_position) return await_previous_kernel();

    const int head_index = blockIdx.x / HEAD_BLOCKS;
    const DeltaHead head(args, head_index, row.slot);
    const int block_channel = blockIdx.x * BLOCK_CHANNELS, warp_channel = block_channel + warp_id() * MMA_M;
    float* stored = head.state + (warp_channel - head.first_channel) * KEY_DIM;
    State state;
    if (row.position > 0) state.load(stored);
    await_previous_kernel();

    const int end = first_row + row.span_rows;
    memory.k[0].start_copy(args.k, first_row, head.key_start, row.span_rows);
    memory.q.start_copy(args.q, first_row, head.key_start, row.span_rows);
    for (int start = first_row, parity = 0; start < end; start += CHUNK_TOKENS, parity ^= 1) {
        const int next = start + CHUNK_TOKENS;
        wait_for_copies();
        memory.v.start_copy(args.v, start, block_channel, end - start);
        start_terms_copy(launch, memory, head_index, start, end - start);
        if (next < end) memory.k[parity ^ 1].start_copy(args.k, next, head.key_start, end - next);
        ByToken errors, results, deltas;
        recall_state(state, memory.k[parity], memory.q, errors, results);

        wait_for_copies();
        if (next < end) memory.q.start_copy(args.q, next, head.key_start, end - next);
        errors.scale(memory, &TokenFactors::key_recall);
        errors.subtract_from_values(memory);
        deltas.add_product(errors, memory, T_START);
        results.scale(memory, &TokenFactors::query_recall);
        results.add_product(deltas, memory, M_START);
        results.store(args.y, start, warp_channel, end - start);
        advance_state(state, deltas, memory.k[parity], memory);
    }
    state.store(stored);
}
