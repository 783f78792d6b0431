// Dequantizes weights for a GEMM's bf16 tensor cores, which pays because each weight is used for many tokens.
//
// A pair of integer codes takes one multiply-add. Read as a bf16, the code n is the subnormal n * 2^-133, so
//
//   (scale * n + bias) * 2^-64 = fma(code, scale * 2^69, bias * 2^-64)
//
// with one rounding. The factor of 2^-64 keeps the scale finite, and the epilogue takes it out of the sums.
//
// Defines: those of weights.cuh.
#ifndef GEMM_WEIGHTS_CUH
#define GEMM_WEIGHTS_CUH
#include "gemv_tile.cuh"

// These formats' scales are first rounded to bf16. A symmetric code's bias is then exactly its scale times a
// power of two. A K-quant's is rounded apart, which moves a weight by about a fiftieth of a step.
constexpr bool ROUNDED_SCALES = CODE == SYMMETRIC || TWO_LEVELS;
// The remaining affine codes are centred on zero first, so that rounding their scales does less harm.
constexpr bool SUBNORMAL_CODES = BF16_SCALE_AND_BIAS || ROUNDED_SCALES;
// The weights, and so the sums, are the true ones times two to this power.
constexpr int WEIGHT_EXPONENT = SUBNORMAL_CODES ? -64 : 0;

DEVICE float true_sum(float sum) {
    return sum * power_of_two(-WEIGHT_EXPONENT);
}

// The scales of a lane's two rows as bf16. Each word is the scale and the bias of one row's group, or if
// there are no biases the scales of both rows'.
struct RoundedScales {
    static constexpr int WORDS = GROUPS * SCALE_FIELDS;
    u32 words[WORDS];

    // The four lanes that share those rows take turns at rounding them. A whole warp calls this.
    DEVICE void load(Tile tile) {
#pragma unroll
        for (int first = 0; first < WORDS; first += QUAD_LANES) {
            const int word = (first + lane_id() % QUAD_LANES) % WORDS;
            const auto read = [&](int second) {
                if (CODE == AFFINE) return read_field(tile, lane_id(), word / 2, word % 2, second);
                return read_field(tile, lane_id(), word, second, 0);
            };
            const u32 own = to_bf16x2(read(0), read(1));
#pragma unroll
            for (int lane = 0; lane < QUAD_LANES && first + lane < WORDS; lane++) {
                words[first + lane] = __shfl_sync(ALL_LANES, own, lane, QUAD_LANES);
            }
        }
    }
};

// A lane's share of a tile, which it dequantizes a pair at a time.
struct TileWeights : LaneWeights {
    RoundedScales rounded;

    // A whole warp calls this.
    DEVICE void load(Tile tile) {
        codes.load(tile, lane_id());
        if (ROUNDED_SCALES) {
            rounded.load(tile);
        } else {
            scales.load(tile, lane_id());
        }
    }

    // One register of an A fragment.
    DEVICE u32 dequantized(int pair) {
        if (!QUANTIZED) return float_pair(codes, pair);
        const int group = pair_group(pair), half = pair_half(pair);
        if constexpr (SUBNORMAL_CODES)
            return from_subnormals(raw_pair(codes, pair), scale_and_bias(group, half), half);

        const float scale = scales.scale(group, half);
        const float bias = fmaf(MIDPOINT, scale, scales.bias(group, half));
        const u32 unscaled = CODE == AFFINE ? centred_pair(codes, pair) : float_pair(codes, pair);
        return bf16x2_fma(unscaled, to_bf16x2(scale, scale), to_bf16x2(bias, bias));
    }

private:
    // Selectors for `__byte_perm`, which take the first half of each of two words, or one half of a word
    // twice.
    static constexpr u32 BOTH_FIRSTS = 0x5410, FIRST_TWICE = 0x1010, SECOND_TWICE = 0x3232;

    // For a symmetric code, its scale stands in for its bias too.
    DEVICE u32 scale_and_bias(int group, int half) const {
        if (CODE == SYMMETRIC)
            return __byte_perm(rounded.words[group], 0, half == 0 ? FIRST_TWICE : SECOND_TWICE);
        if (ROUNDED_SCALES) return rounded.words[(2 * group + half) % RoundedScales::WORDS];
        return ((const u32*)&scales.stored[ROUNDED_SCALES ? 0 : group])[half];
    }

    DEVICE static u32 from_subnormals(u32 raw, u32 scale_and_bias, int half) {
        const int code_exponent = sum_exponent(half) - INPUT_EXPONENT;
        constexpr u32 BIAS_FACTOR = CODE == SYMMETRIC
                                        ? bf16x2_power_of_two(WEIGHT_EXPONENT + BITS - 1) | BF16X2_SIGNS
                                        : bf16x2_power_of_two(WEIGHT_EXPONENT);
        const u32 factors =
            __byte_perm(bf16x2_power_of_two(WEIGHT_EXPONENT - code_exponent), BIAS_FACTOR, BOTH_FIRSTS);
        const u32 scaled = bf16x2_fma(scale_and_bias, factors, 0);
        return bf16x2_fma(raw, __byte_perm(scaled, 0, FIRST_TWICE), __byte_perm(scaled, 0, SECOND_TWICE));
    }
};

// All the A fragments of a tile in shared memory.
DEVICE void dequantize(Tile tile, u32 (&fragments)[PAIRS]) {
    TileWeights weights;
    weights.load(tile);
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
        fragments[pair] = weights.dequantized(pair);
    }
}
#endif
