// Takes some channels of one head through a long span, one chunk after another.
//
// After the copying threads, a block has a computing warp for every 16 of its channels. Such a warp keeps its
// rows of the state as C fragments (see mma.cuh), and computes only matrices whose rows are channels too. So
// each result is already the A operand of the next product, and never leaves its lane.
//
// A stage is all that a chunk needs in shared memory. Where there is room for two, they are used in turn:
//
//   copy      | chunk 0 | chunk 1 | chunk 2 |
//   compute             | chunk 0 | chunk 1 |
//
// Defines: those of chunk.cuh; BLOCK_CHANNELS; STAGES, which is 1 or 2.
#ifndef CHUNK_PIPELINE_CUH
#define CHUNK_PIPELINE_CUH
#include "chunk.cuh"

constexpr int THREADS = COPYING_THREADS + BLOCK_CHANNELS / MMA_M * WARP_SIZE;

DEVICE bool is_copying_warp() {
    return uniform_warp_id() < TOKEN_TILES;
}

// The first of a computing warp's channels, among the block's.
DEVICE int warp_channel() {
    return (warp_id() - TOKEN_TILES) * MMA_M;
}

// The two kinds of warp meet at this from different places.
DEVICE void sync_pipeline() {
    barrier_sync<1, THREADS>();
}

// The copying threads call this, and it calls `start_copies(stage, chunk)`.
template <class Stage, class StartCopies>
DEVICE void copy_chunks(Stage* stages, int first_row, int rows, StartCopies start_copies) {
    static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);
    for (int index = 0; index * CHUNK_TOKENS < rows; index++) {
        start_copies(stages[index % STAGES], Chunk::of_run({first_row, rows}, index));
        wait_for_own_copies();
        sync_pipeline();
        if (STAGES == 1) sync_pipeline();
    }
}

// The computing warps call this, and it calls `compute(stage, chunk)`.
template <class Stage, class Compute>
DEVICE void compute_chunks(const Stage* stages, int first_row, int rows, Compute compute) {
    for (int index = 0; index * CHUNK_TOKENS < rows; index++) {
        sync_pipeline();
        compute(stages[index % STAGES], Chunk::of_run({first_row, rows}, index));
        if (STAGES == 1) sync_pipeline();
    }
}

// One head's part of the `ChunkTerms`, in a stage.
template <int WIDTH>
struct StagedTerms {
    TokenTile<WIDTH> matrices;
    TokenFactors factors[CHUNK_TOKENS];

    DEVICE void start_copy(const ChunkTerms& terms, Chunk chunk, int head) {
        matrices.start_copy(terms.matrices, chunk, head * WIDTH);
        const int token = threadIdx.x;
        if (token < CHUNK_TOKENS)
            cp_async(factors + token, terms.factors[chunk.row(token)] + head, chunk.has(token));
    }
};

// A computing warp's 16 rows of a matrix, as C fragments.
template <int WIDTH>
struct ChannelRows {
    float at[WIDTH / MMA_N][C_REGISTERS] = {};

    // Calls `visit(element, row, column)` with each element that this lane holds.
    template <class Visit>
    DEVICE void for_each(Visit visit) {
#pragma unroll
        for (int n = 0; n < WIDTH / MMA_N; n++) {
#pragma unroll
            for (int i = 0; i < C_REGISTERS; i++) {
                visit(at[n][i], fragment_row(lane_id(), c_half(i)), n * MMA_N + c_column(lane_id(), i));
            }
        }
    }

    // Rounds 16 columns to an A operand.
    DEVICE void to_operand(u32 (&a)[A_REGISTERS], int first_column) const {
#pragma unroll
        for (int i = 0; i < A_REGISTERS; i++) {
            const float* pair = at[first_column / MMA_N + i / 2] + i % 2 * 2;
            a[i] = to_bf16x2(pair[0], pair[1]);
        }
    }
};

// A matrix that has a column for each of a chunk's tokens.
struct ByToken : ChannelRows<CHUNK_TOKENS> {
    // Multiplies each column by one of its token's factors.
    DEVICE void scale(const TokenFactors* factors, float TokenFactors::* factor) {
        for_each([&](float& own, int, int token) { own *= factors[token].*factor; });
    }

    // Calls `visit(element, other)` with the matching elements of this matrix and of a tile's transpose.
    template <class Visit>
    DEVICE void for_each_with(const TokenTile<BLOCK_CHANNELS>& tile, Visit visit) {
#pragma unroll
        for (int token = 0; token < CHUNK_TOKENS; token += MMA_M) {
            u32 words[LDMATRIX_COUNT];
            tile.load_by_token(words, token, warp_channel());
#pragma unroll
            for (int element = 0; element < 2 * C_REGISTERS; element++) {
                const int n = element / C_REGISTERS, i = element % C_REGISTERS;
                const u16 bits = words[n + 2 * c_half(i)] >> (i % 2 * 16);
                visit(at[token / MMA_N + n][i], widen(bf16{bits}));
            }
        }
    }

    // Adds `other` times the transpose of a lower triangular matrix, which starts at a column of `matrices`.
    template <int WIDTH>
    DEVICE void add_product(const ByToken& other, const TokenTile<WIDTH>& matrices, int first_column) {
#pragma unroll
        for (int source = 0; source < CHUNK_TOKENS; source += MMA_K) {
            u32 a[A_REGISTERS];
            other.to_operand(a, source);
#pragma unroll
            for (int token = source; token < CHUNK_TOKENS; token += MMA_M) {
                matrices.multiply_transposed(at + token / MMA_N, a, token, first_column + source);
            }
        }
    }

    // Stores each column in its token's row of `y`.
    DEVICE void store(Rows<bf16> y, Chunk chunk, int block_channel) const {
        const int first_channel = block_channel + warp_channel() + c_column(lane_id(), 0);
#pragma unroll
        for (int n = 0; n < CHUNK_TOKENS / MMA_N; n++) {
            const int token = n * MMA_N + fragment_row(lane_id(), 0);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const u32 channels = transposed(to_bf16x2(at[n][2 * half], at[n][2 * half + 1]));
                u32* to = (u32*)(y[chunk.first_row + token] + first_channel + half * HALF_ROWS);
                if (chunk.has(token)) *to = channels;
            }
        }
    }
};

template <int WIDTH>
struct State : ChannelRows<WIDTH> {
    float* stored;

    // Takes where the block's first channel is stored. A sequence starts with a state of zeros.
    DEVICE State(float* block_state, int position) : stored(block_state + warp_channel() * WIDTH) {
        if (position == 0) return;
        this->for_each([&](float& own, int row, int column) { own = stored[row * WIDTH + column]; });
    }

    DEVICE void store() {
        this->for_each([&](float own, int row, int column) { stored[row * WIDTH + column] = own; });
    }

    // The state times each token's row of a tile.
    DEVICE ByToken recall(const TokenTile<WIDTH>& tile) const {
        ByToken recalled;
#pragma unroll
        for (int dim = 0; dim < WIDTH; dim += MMA_K) {
            u32 a[A_REGISTERS];
            this->to_operand(a, dim);
#pragma unroll
            for (int token = 0; token < CHUNK_TOKENS; token += MMA_M) {
                tile.multiply_transposed(recalled.at + token / MMA_N, a, token, dim);
            }
        }
        return recalled;
    }

    // Brings the state to the end of a chunk, in which each token adds its column of `values` times its key.
    DEVICE void advance(ByToken values, const TokenTile<WIDTH>& keys, const TokenFactors* factors) {
        const float decay = factors[0].chunk_decay;
        this->for_each([&](float& own, int, int) { own *= decay; });
        values.scale(factors, &TokenFactors::carry);
#pragma unroll
        for (int token = 0; token < CHUNK_TOKENS; token += MMA_K) {
            u32 a[A_REGISTERS];
            values.to_operand(a, token);
#pragma unroll
            for (int dim = 0; dim < WIDTH; dim += 2 * MMA_N) {
                keys.multiply(this->at + dim / MMA_N, a, token, dim);
            }
        }
    }
};
#endif
