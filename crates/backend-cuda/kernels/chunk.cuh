// What the kernels share that take a recurrence through a span in chunks of tokens, as matmuls.
//
// Each recurrence has two kernels. The first computes what doesn't depend on the state, for all the chunks at
// once. The second is built on chunk_pipeline.cuh, and takes the chunks in turn.
//
// Defines: CHUNK_TOKENS; SHARED_BYTES, the shared memory that the launch has.
#ifndef CHUNK_CUH
#define CHUNK_CUH
#include "bf16x2.cuh"
#include "mma.cuh"
#include "step.cuh"

constexpr int TOKEN_TILES = CHUNK_TOKENS / MMA_M;
constexpr int LANE_TOKENS = CHUNK_TOKENS / WARP_SIZE;
constexpr int VECTOR_LEN = CP_ASYNC_BYTES / sizeof(bf16);
// A block's first threads, which have a warp for each tile of tokens. They make all its copies.
constexpr int COPYING_THREADS = TOKEN_TILES * WARP_SIZE;

// Up to CHUNK_TOKENS neighbouring rows of one span.
struct Chunk {
    int first_row, count;

    DEVICE static Chunk of_run(QueryRun run, int index) {
        const int skipped = index * CHUNK_TOKENS;
        return {run.first_row + skipped, min(run.count - skipped, CHUNK_TOKENS)};
    }

    DEVICE bool has(int token) const {
        return token < count;
    }

    // A token that the chunk doesn't have repeats its last one.
    DEVICE int row(int token) const {
        return first_row + min(token, count - 1);
    }
};

// A matrix in shared memory, with a row for each token. Padding puts neighbouring rows in different banks.
template <int WIDTH>
struct alignas(CP_ASYNC_BYTES) TokenTile {
    bf16 at[CHUNK_TOKENS][WIDTH + VECTOR_LEN];

    // The copying threads call this. The tokens that the chunk doesn't have become zero.
    DEVICE void start_copy(Rows<bf16> from, Chunk chunk, int first_column) {
        constexpr int ROW_VECTORS = WIDTH / VECTOR_LEN;
#pragma unroll 4
        for (int vector = threadIdx.x; vector < CHUNK_TOKENS * ROW_VECTORS; vector += COPYING_THREADS) {
            const int token = vector / ROW_VECTORS, column = vector % ROW_VECTORS * VECTOR_LEN;
            cp_async(&at[token][column], from[chunk.row(token)] + first_column + column, chunk.has(token));
        }
    }

    // The 16 x 16 square at a token and a column, as an A operand.
    DEVICE void load(u32* fragment, int token, int column) const {
        ldmatrix(fragment, lane_row(token, column));
    }

    // The same square as two B operands whose K is the token, for its first 8 columns and for its last 8.
    DEVICE void load_by_token(u32* fragments, int token, int column) const {
        ldmatrix_transposed(fragments, lane_row(token, column));
    }

    // Adds A times the same square to two C fragments, whose N is the square's column.
    DEVICE void multiply(float (*c)[C_REGISTERS], const u32* a, int token, int column) const {
        u32 square[2 * B_REGISTERS];
        load_by_token(square, token, column);
        mma(c[0], a, square);
        mma(c[1], a, square + B_REGISTERS);
    }

    // The same with the square's transpose, so that N is the token.
    DEVICE void multiply_transposed(float (*c)[C_REGISTERS], const u32* a, int token, int column) const {
        // An A operand's halves are B operands of the transposed matrix.
        u32 square[A_REGISTERS];
        load(square, token, column);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const u32 tokens[B_REGISTERS] = {square[half], square[half + 2]};
            mma(c[half], a, tokens);
        }
    }

private:
    DEVICE const bf16* lane_row(int token, int column) const {
        return &at[token + lane_id() % MMA_M][column + lane_id() / MMA_M * LDMATRIX_COLS];
    }
};

DEVICE void wait_for_own_copies() {
    cp_async_commit();
    cp_async_wait<0>();
}

// Computes the dot products of one tile's tokens, `to`, with another's, `from`. Each warp takes 16 of `to`,
// and as many squares of `from` as reach the diagonal. It calls `visit(to, from, products)` with the products
// of a token and two neighbouring ones.
template <int WIDTH, class Visit>
DEVICE void for_each_causal_product(const TokenTile<WIDTH>& to, const TokenTile<WIDTH>& from, Visit visit) {
    const int own = warp_id() * MMA_M;
#pragma unroll 1
    for (int source = 0; source <= own; source += MMA_M) {
        float products[2][C_REGISTERS] = {};
#pragma unroll
        for (int dim = 0; dim < WIDTH; dim += MMA_K) {
            u32 a[A_REGISTERS];
            to.load(a, own, dim);
            from.multiply_transposed(products, a, source, dim);
        }
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            const int n = pair / 2, half = pair % 2;
            visit(own + fragment_row(lane_id(), half), source + n * MMA_N + c_column(lane_id(), 0),
                  products[n] + 2 * half);
        }
    }
}

// How the state decays through a chunk.
struct Decays {
    // The logarithm of the decay from the chunk's start through each token.
    float log_decay[CHUNK_TOKENS];

    // One warp calls this. The tokens that the chunk doesn't have leave the state as it is.
    template <class LogDecayOf>
    DEVICE void compute(Chunk chunk, LogDecayOf log_decay_of) {
        float earlier = 0;
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            const int token = i * WARP_SIZE + lane_id();
            const float own = log_decay_of(token);
            float sum = chunk.has(token) ? own : 0.0f;
#pragma unroll
            for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
                const float before = __shfl_up_sync(ALL_LANES, sum, distance);
                if (lane_id() >= distance) sum += before;
            }
            log_decay[token] = earlier + sum;
            earlier += __shfl_sync(ALL_LANES, sum, WARP_SIZE - 1);
        }
    }

    // What is left at a token of the state before the chunk.
    DEVICE float from_start(int to) const {
        return __expf(log_decay[to]);
    }

    // What is left at token `to` of what token `from` added.
    DEVICE float between(int from, int to) const {
        return from <= to ? __expf(log_decay[to] - log_decay[from]) : 0.0f;
    }
};

constexpr int LAST_TOKEN = CHUNK_TOKENS - 1;

// The factors that the first kernel leaves for one token and head.
struct alignas(CP_ASYNC_BYTES) TokenFactors {
    // Those of what its query and its key recall from the state before the chunk.
    float query_recall, key_recall;
    // That of what it adds to the state after the chunk.
    float carry;
    // That of the state itself, over the whole chunk.
    float chunk_decay;
};

// What the first kernel leaves for the second.
struct ChunkTerms {
    HOST_FIELDS(ChunkTerms);
};
#endif
