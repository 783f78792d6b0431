// Dequantizes weights for a GEMM's bf16 tensor cores, which pays because each weight is used for many tokens.
//
// An affine pair takes one multiply-add. Read as a bf16, the code n is the subnormal n * 2^-133, so
//
//   (scale * n + bias) * 2^-64 = fma(code, scale * 2^69, bias * 2^-64)
//
// with one rounding. The factor of 2^-64 keeps the scale finite, and the epilogue takes it out of the sums.
//
// Defines: those of weights.cuh.
#ifndef GEMM_WEIGHTS_CUH
#define GEMM_WEIGHTS_CUH
#include "gemv_tile.cuh"

// Other scales would have to be rounded to bf16, which only centred codes can bear.
constexpr bool SUBNORMAL_CODES = BF16_SCALE_AND_BIAS;
// The weights, and so the sums, are the true ones times two to this power.
constexpr int WEIGHT_EXPONENT = SUBNORMAL_CODES ? -64 : 0;

DEVICE float true_sum(float sum) {
    return sum * power_of_two(-WEIGHT_EXPONENT);
}

// A lane's share of a tile, which it dequantizes a pair at a time.
struct TileWeights : LaneWeights {
    // One register of an A fragment.
    DEVICE u32 dequantized(int pair) {
        if (!QUANTIZED) return float_pair(codes, pair);
        const int group = pair_group(pair), half = pair_half(pair);
        if constexpr (SUBNORMAL_CODES) return from_subnormals(raw_pair(codes, pair), scales.stored[group], half);

        const float scale = scales.scale(group, half);
        const float bias = CODE == AFFINE ? fmaf(MIDPOINT, scale, scales.bias(group, half)) : 0.0f;
        const u32 unscaled = INTEGER_CODES ? centred_pair(codes, pair) : float_pair(codes, pair);
        return bf16x2_fma(unscaled, to_bf16x2(scale, scale), to_bf16x2(bias, bias));
    }

private:
    DEVICE static u32 from_subnormals(u32 raw, const Scales& scales, int half) {
        // Selectors for `__byte_perm`, which take the first half of each of two words, or one half of a word
        // twice.
        constexpr u32 BOTH_FIRSTS = 0x5410, FIRST_TWICE = 0x1010, SECOND_TWICE = 0x3232;
        const int code_exponent = sum_exponent(half) - INPUT_EXPONENT;
        const u32 factors = __byte_perm(bf16x2_power_of_two(WEIGHT_EXPONENT - code_exponent),
                                        bf16x2_power_of_two(WEIGHT_EXPONENT), BOTH_FIRSTS);
        const u32 scale_and_bias = bf16x2_fma(((const u32*)&scales)[half], factors, 0);
        return bf16x2_fma(raw, __byte_perm(scale_and_bias, 0, FIRST_TWICE),
                          __byte_perm(scale_and_bias, 0, SECOND_TWICE));
    }
};

// All the A fragments of a tile in shared memory.
DEVICE void dequantize(Tile tile, u32 (&fragments)[PAIRS]) {
    TileWeights weights;
    weights.load(tile, lane_id());
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
        fragments[pair] = weights.dequantized(pair);
    }
}
#endif
