// One warp's share of FlashAttention-2 (https://arxiv.org/abs/2307.08691), which prefill and decode both use.
//
// For each tile of keys and values in shared memory, the warp takes three steps:
//
//   compute_scores      S = Q K^T                                Q is the A operand, and K is B
//   update_softmax      P = exp(S - max), and O is rescaled      an online softmax, in registers
//   accumulate_values   O += P V                                 P is the A operand, and V is B
//
// S, P and O are C fragments (see mma.cuh), so one quad holds all of two queries in every 16. Two
// neighbouring C fragments of P have the layout of one A fragment, so P never leaves its lane:
//
//                  keys 0..7       keys 8..15
//                +---------------+---------------+        +------+------+
//   query q      | c[0]   c[1]   | c[0]   c[1]   |        | a[0] | a[2] |
//                +---------------+---------------+   ->   +------+------+
//   query q + 8  | c[2]   c[3]   | c[2]   c[3]   |        | a[1] | a[3] |
//                +---------------+---------------+        +------+------+
//
// Defines: those of kv_tile.cuh.
#ifndef FLASH_ATTENTION_CUH
#define FLASH_ATTENTION_CUH
#include "bf16x2.cuh"
#include "kv_tile.cuh"
#include "mma.cuh"

// The softmax works in base 2, which the hardware has an instruction for.
constexpr float LOG2_E = 1.44269504f;

DEVICE float minus_infinity() {
    return __int_as_float(0xff800000);
}

// Converts bytes 0 and 2 of a word from int8. Each is 128 plus its low 7 bits, less 128 or 256 by its sign.
DEVICE u32 even_bytes_to_bf16x2(u32 word) {
    const u32 low_bits_plus_128 = and_or(word, BF16X2_MANTISSAS, BF16X2_128);
    const u32 offset = and_or(word, BF16X2_EXPONENT_LOW_BITS, BF16X2_MINUS_128);
    return bf16x2_fma(low_bits_plus_128, BF16X2_ONE, offset);
}

// The same for bytes 1 and 3.
DEVICE u32 odd_bytes_to_bf16x2(u32 word) {
    return even_bytes_to_bf16x2(word >> 8);
}

// The warp has Q_TILES tiles of 16 queries, and takes TILE_KEYS keys at a time. If HALVES is 1, only the
// first 8 queries of a tile are wanted, and the others have no softmax. It computes OUTPUT_DIM elements of
// each output.
template <int Q_TILES, int TILE_KEYS, int HALVES, int OUTPUT_DIM = KEY_DIM>
struct FlashAttention {
    static constexpr int SCORE_FRAGMENTS = TILE_KEYS / MMA_N;
    static constexpr int OUTPUT_FRAGMENTS = OUTPUT_DIM / MMA_N;

    // O, which has not yet been divided by the row's sum.
    // If HALVES is 1, two fragments of O are the two halves of one C fragment, which saves registers.
    float output[Q_TILES][OUTPUT_FRAGMENTS * HALVES / 2][C_REGISTERS] = {};
    // For the query in each half of a tile: its greatest score so far, and this lane's part of the sum of P.
    float row_max[Q_TILES][2];
    float row_sum[Q_TILES][2] = {};
    // S, and then P.
    float scores[Q_TILES][SCORE_FRAGMENTS][C_REGISTERS];

    DEVICE FlashAttention() {
#pragma unroll
        for (int tile = 0; tile < Q_TILES; tile++) {
            row_max[tile][0] = NO_SCORE;
            row_max[tile][1] = NO_SCORE;
        }
    }

    // `query_at(i)` is the row of query `i` of the first tile. The other tiles follow it in shared memory.
    template <class QueryAt>
    DEVICE void compute_scores(QueryAt query_at, const bf16* keys) {
        // The four matrices of each `ldmatrix`:
        //
        //                  dims 0..7  8..15                    dims 0..7  8..15
        //   queries 0..7       0        2         keys 0..7        0        1
        //   queries 8..15      1        3         keys 8..15       2        3
        const int lane = lane_id();
        const int key_row = lane % LDMATRIX_ROWS + lane / (2 * LDMATRIX_ROWS) * LDMATRIX_ROWS;
        const bf16* query = query_at(lane % MMA_M);
        const bf16* key = keys + key_row * KV_PITCH + lane / LDMATRIX_ROWS % 2 * LDMATRIX_COLS;
        memset(scores, 0, sizeof(scores));
#pragma unroll
        for (int dim = 0; dim < KEY_DIM; dim += MMA_K) {
            u32 q[Q_TILES][A_REGISTERS];
#pragma unroll
            for (int tile = 0; tile < Q_TILES; tile++) {
                ldmatrix(q[tile], query + tile * MMA_M * Q_PITCH + dim + lane / MMA_M * LDMATRIX_COLS);
            }
#pragma unroll
            for (int n = 0; n < SCORE_FRAGMENTS; n += 2) {
                u32 k[LDMATRIX_COUNT];
                ldmatrix(k, key + n * MMA_N * KV_PITCH + dim);
#pragma unroll
                for (int tile = 0; tile < Q_TILES; tile++) {
                    mma(scores[tile][n], q[tile], k);
                    mma(scores[tile][n + 1], q[tile], k + B_REGISTERS);
                }
            }
        }
    }

    // With int8 keys, `ldmatrix` gives a lane four neighbouring elements of a key, which is not the layout of
    // B. But a dot product may take its terms in any order, so the queries are permuted to match:
    //
    //   a lane's elements   0  1  2  3      b[0], a[0] and a[1] take 0 and 2
    //                                       b[1], a[2] and a[3] take 1 and 3
    template <class QueryAt>
    DEVICE void compute_scores(QueryAt query_at, const i8* keys) {
        // Selectors for `__byte_perm`, which take that half of each of two words.
        constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
        constexpr int LANE_DIMS = MMA_K / QUAD_LANES;
        const int lane = lane_id();
        memset(scores, 0, sizeof(scores));
#pragma unroll
        for (int dim = 0; dim < KEY_DIM; dim += MMA_K) {
            u32 q[Q_TILES][A_REGISTERS] = {};
#pragma unroll
            for (int tile = 0; tile < Q_TILES; tile++) {
#pragma unroll
                for (int half = 0; half < HALVES; half++) {
                    const bf16* query = query_at(fragment_row(lane, half)) + tile * MMA_M * Q_PITCH;
                    const uint2 elements = *(const uint2*)(query + dim + lane % QUAD_LANES * LANE_DIMS);
                    q[tile][half] = __byte_perm(elements.x, elements.y, LOW_HALVES);
                    q[tile][half + 2] = __byte_perm(elements.x, elements.y, HIGH_HALVES);
                }
            }
            u32 codes[LDMATRIX_COUNT];
#pragma unroll
            for (int n = 0; n < SCORE_FRAGMENTS; n++) {
                if (n % LDMATRIX_COUNT == 0) ldmatrix(codes, keys + (n * MMA_N + lane) * KV_PITCH + dim);
                const u32 word = codes[n % LDMATRIX_COUNT];
                const u32 k[B_REGISTERS] = {even_bytes_to_bf16x2(word), odd_bytes_to_bf16x2(word)};
#pragma unroll
                for (int tile = 0; tile < Q_TILES; tile++) {
                    mma(scores[tile][n], q[tile], k);
                }
            }
        }
        for_each_score([&](float& score, int, int key) { score *= *scale_of_row(keys, key); });
    }

    // Turns S into P. Unless `all_visible`, each score is masked by `is_visible(query, key)`.
    template <class IsVisible>
    DEVICE void update_softmax(const Scoring& scoring, bool all_visible, IsVisible is_visible) {
        // Without a soft cap, the scale is folded into the exponential.
        float scale = scoring.scale * LOG2_E;
        if (scoring.cap > 0) {
            for_each_score([&](float& score, int, int) { score = scoring(score); });
            scale = LOG2_E;
        }
        if (!all_visible) {
            for_each_score([&](float& score, int query, int key) {
                score = is_visible(query, key) ? score : minus_infinity();
            });
        }
#pragma unroll
        for (int tile = 0; tile < Q_TILES; tile++) {
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                update_row(tile, half, scale);
            }
        }
    }

    DEVICE void accumulate_values(const bf16* values, int first_dim = 0) {
        // The four matrices of each `ldmatrix`:
        //
        //                dims 0..7  8..15
        //   keys 0..7        0        2
        //   keys 8..15       1        3
        const bf16* value = values + lane_id() % MMA_K * KV_PITCH + lane_id() / MMA_K * LDMATRIX_COLS;
#pragma unroll
        for (int step = 0; step < TILE_KEYS / MMA_K; step++) {
            u32 p[Q_TILES][A_REGISTERS];
            pack_probabilities(p, step);
#pragma unroll
            for (int n = 0; n < OUTPUT_FRAGMENTS; n += 2) {
                u32 v[LDMATRIX_COUNT];
                ldmatrix_transposed(v, value + step * MMA_K * KV_PITCH + first_dim + n * MMA_N);
                accumulate(n, p, {v[0], v[1]});
                accumulate(n + 1, p, {v[2], v[3]});
            }
        }
    }

    // With int8 values, `ldmatrix` transposes pairs of elements, so a register holds two dims of two keys:
    //
    //   byte   0               1               2               3
    //          key k, dim d    key k, d + 1    key k + 1, d    key k + 1, d + 1
    //
    // So of every 16 dims, one fragment of O takes the even ones, and the next fragment takes the odd ones.
    DEVICE void accumulate_values(const i8* values, int first_dim = 0) {
        constexpr int LOAD_K_STEPS = LDMATRIX_COUNT / B_REGISTERS;
        for_each_score([&](float& probability, int, int key) { probability *= *scale_of_row(values, key); });
#pragma unroll
        for (int first_step = 0; first_step < TILE_KEYS / MMA_K; first_step += LOAD_K_STEPS) {
            u32 p[LOAD_K_STEPS][Q_TILES][A_REGISTERS];
            pack_probabilities(p[0], first_step);
            pack_probabilities(p[1], first_step + 1);
#pragma unroll
            for (int n = 0; n < OUTPUT_FRAGMENTS; n += 2) {
                u32 codes[LDMATRIX_COUNT];
                ldmatrix_transposed(
                    codes, values + (first_step * MMA_K + lane_id()) * KV_PITCH + first_dim + n * MMA_N);
#pragma unroll
                for (int step = 0; step < LOAD_K_STEPS; step++) {
                    const u32* words = codes + step * B_REGISTERS;
                    accumulate(n, p[step], {even_bytes_to_bf16x2(words[0]), even_bytes_to_bf16x2(words[1])});
                    accumulate(n + 1, p[step],
                               {odd_bytes_to_bf16x2(words[0]), odd_bytes_to_bf16x2(words[1])});
                }
            }
        }
    }

    // Calls `visit(pair, first, second)` with each pair of dims that this lane holds of a query's output.
    template <class Visit>
    DEVICE void for_each_output_pair(int tile, int half, Visit visit) {
        constexpr int FRAGMENT_PAIRS = MMA_N / 2;
#pragma unroll
        for (int n = 0; n < OUTPUT_FRAGMENTS; n++) {
            if (INT8_CACHE) {
                // A pair is the same register of the even dims' fragment and of the odd dims'.
                const int even = n / 2 * 2;
                visit(even * FRAGMENT_PAIRS + c_column(lane_id(), n % 2), output_at(tile, even, half, n % 2),
                      output_at(tile, even + 1, half, n % 2));
            } else {
                visit(n * FRAGMENT_PAIRS + lane_id() % QUAD_LANES, output_at(tile, n, half, 0),
                      output_at(tile, n, half, 1));
            }
        }
    }

    // Calls `visit(score, query, key)` with each of this lane's scores.
    template <class Visit>
    DEVICE void for_each_score(Visit visit) {
#pragma unroll
        for (int tile = 0; tile < Q_TILES; tile++) {
#pragma unroll
            for (int n = 0; n < SCORE_FRAGMENTS; n++) {
#pragma unroll
                for (int i = 0; c_half(i) < HALVES; i++) {
                    const int query = tile * MMA_M + fragment_row(lane_id(), c_half(i));
                    const int key = n * MMA_N + c_column(lane_id(), i);
                    visit(scores[tile][n][i], query, key);
                }
            }
        }
    }

private:
    // Element `i` of those that a lane holds of one row, across neighbouring C fragments.
    DEVICE static float& row_element(float (*fragments)[C_REGISTERS], int half, int i) {
        return fragments[i / 2][2 * half + i % 2];
    }

    // Element `i` of the two that a lane holds of one row, in fragment `n` of O.
    DEVICE float& output_at(int tile, int n, int half, int i) {
        return HALVES == 1 ? output[tile][n / 2][2 * (n % 2) + i] : output[tile][n][2 * half + i];
    }

    // The online softmax of one query. A new maximum shrinks everything that was summed under the old one.
    DEVICE void update_row(int tile, int half, float scale) {
        float lane_max = row_element(scores[tile], half, 0);
#pragma unroll
        for (int i = 1; i < 2 * SCORE_FRAGMENTS; i++) {
            lane_max = fmaxf(lane_max, row_element(scores[tile], half, i));
        }
        const float new_max = fmaxf(row_max[tile][half], warp_reduce_max<QUAD_LANES>(lane_max) * scale);
        const float correction = fast_exp2(row_max[tile][half] - new_max);
        row_max[tile][half] = new_max;
        row_sum[tile][half] *= correction;
#pragma unroll
        for (int i = 0; i < 2 * SCORE_FRAGMENTS; i++) {
            float& score = row_element(scores[tile], half, i);
            score = fast_exp2(fmaf(score, scale, -new_max));
            row_sum[tile][half] += score;
        }
#pragma unroll
        for (int i = 0; i < 2 * OUTPUT_FRAGMENTS; i++) {
            output_at(tile, i / 2, half, i % 2) *= correction;
        }
    }

    // Rounds the probabilities of 16 keys to A fragments.
    DEVICE void pack_probabilities(u32 (&p)[Q_TILES][A_REGISTERS], int step) const {
#pragma unroll
        for (int tile = 0; tile < Q_TILES; tile++) {
#pragma unroll
            for (int i = 0; i < A_REGISTERS; i++) {
                const float* pair = scores[tile][2 * step + i / 2] + i % 2 * 2;
                p[tile][i] = i % 2 < HALVES ? to_bf16x2(pair[0], pair[1]) : 0;
            }
        }
    }

    // Adds P V to fragment `n` of every tile's output.
    DEVICE void accumulate(int n, const u32 (&p)[Q_TILES][A_REGISTERS], const u32 (&v)[B_REGISTERS]) {
#pragma unroll
        for (int tile = 0; tile < Q_TILES; tile++) {
            const u32 in_lower_half[A_REGISTERS] = {0, p[tile][0], 0, p[tile][2]};
            mma(output[tile][n * HALVES / 2], HALVES == 1 && n % 2 == 1 ? in_lower_half : p[tile], v);
        }
    }
};
#endif
