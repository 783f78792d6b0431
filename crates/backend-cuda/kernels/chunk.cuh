// What the kernels share that take a recurrence through a span in chunks of tokens, as matmuls.
//
// Defines: CHUNK_TOKENS; THREADS.
#ifndef CHUNK_CUH
#define CHUNK_CUH
#include "bf16x2.cuh"
#include "mma.cuh"

constexpr int TOKEN_TILES = CHUNK_TOKENS / MMA_M;
constexpr int LANE_TOKENS = CHUNK_TOKENS / WARP_SIZE;
constexpr int VECTOR_LEN = CP_ASYNC_BYTES / sizeof(bf16);

// A matrix in shared memory, with a row for each token. Padding puts neighbouring rows in different banks.
template <int WIDTH>
struct alignas(CP_ASYNC_BYTES) TokenTile {
    bf16 at[CHUNK_TOKENS][WIDTH + VECTOR_LEN];

    // The whole block calls this. The rows from `count` on become zero.
    DEVICE void start_copy(Rows<bf16> from, int first_row, int first_column, int count) {
        constexpr int ROW_VECTORS = WIDTH / VECTOR_LEN;
#pragma unroll 4
        for (int vector = threadIdx.x; vector < CHUNK_TOKENS * ROW_VECTORS; vector += THREADS) {
            const int token = vector / ROW_VECTORS, column = vector % ROW_VECTORS * VECTOR_LEN;
            const bf16* source = from[first_row + min(token, count - 1)] + first_column + column;
            cp_async(&at[token][column], source, token < count);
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

DEVICE void wait_for_copies() {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
}

// The running sum over a chunk's tokens, of which a warp gives 32 at a time.
struct RunningSum {
    float earlier = 0;

    // The sum through this lane's token.
    DEVICE float add(float term) {
#pragma unroll
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            const float before = __shfl_up_sync(ALL_LANES, term, distance);
            if (lane_id() >= distance) term += before;
        }
        const float sum = earlier + term;
        earlier = __shfl_sync(ALL_LANES, sum, WARP_SIZE - 1);
        return sum;
    }
};

// 16 rows of a head's state, which a warp keeps as C fragments.
template <int WIDTH>
struct StateRows {
    float at[WIDTH / MMA_N][C_REGISTERS] = {};

    DEVICE void load(const float* first_row) {
        for_each([&](float& own, int offset) { own = first_row[offset]; });
    }

    DEVICE void store(float* first_row) {
        for_each([&](float own, int offset) { first_row[offset] = own; });
    }

    DEVICE void scale(float factor) {
        for_each([&](float& own, int) { own *= factor; });
    }

    // Adds A times the rows of a tile that start at `token`.
    DEVICE void add_product(const u32* a, const TokenTile<WIDTH>& tile, int token) {
#pragma unroll
        for (int n = 0; n < WIDTH / MMA_N; n += 2) {
            tile.multiply(at + n, a, token, n * MMA_N);
        }
    }

private:
    template <class Visit>
    DEVICE void for_each(Visit visit) {
#pragma unroll
        for (int n = 0; n < WIDTH / MMA_N; n++) {
#pragma unroll
            for (int i = 0; i < C_REGISTERS; i++) {
                const int row = fragment_row(lane_id(), c_half(i));
                visit(at[n][i], row * WIDTH + n * MMA_N + c_column(lane_id(), i));
            }
        }
    }
};
#endif
