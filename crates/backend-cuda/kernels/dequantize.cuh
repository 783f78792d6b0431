// Turns a tile's codes into bf16 A fragments, with bit operations in place of conversion instructions.
//
// tile.cuh stores the codes in fragment order, so no lane needs another's. A lane's 16 pairs are the four A
// fragments that lie across the tile:
//
//                columns 0..15   16..31    32..47    48..63
//                +-----+-----+-----+-----+-----+-----+-----+-----+
//   rows 0..7    |  0  |  2  |  4  |  6  |  8  | 10  | 12  | 14  |
//                +-----+-----+-----+-----+-----+-----+-----+-----+
//   rows 8..15   |  1  |  3  |  5  |  7  |  9  | 11  | 13  | 15  |
//                +-----+-----+-----+-----+-----+-----+-----+-----+
//
// Defines: those of tile.cuh.
#ifndef DEQUANTIZE_CUH
#define DEQUANTIZE_CUH
#include "bf16x2.cuh"
#include "mma.cuh"
#include "tile.cuh"

// The `mma` instructions that it takes to cross one tile.
constexpr int TILE_K_STEPS = TILE_COLS / MMA_K;
// The bytes of one input row that meet one tile.
constexpr int CHUNK_BYTES = TILE_COLS * sizeof(bf16);

// A word with the pair's codes at the bottom of each half, and other codes above them.
DEVICE u32 unmasked_pair(Codes& codes, int pair) {
    constexpr int HALF_WORD_BITS = 16;
    const int offset = pair * BITS;
    // `% BITS` changes nothing where this is used. It keeps the index in range for the other widths.
    return codes.word(offset / HALF_WORD_BITS % BITS) >> (offset % HALF_WORD_BITS);
}

// Widens a pair of FP4 or FP8 codes. With its fields moved to where bf16 has them, a small float is wrong
// only by the difference of the exponent biases, even if it is subnormal. For E4M3:
//
//   code   . . . . . . . . s e e e e m m m
//   bf16   s 0 0 0 0 e e e e m m m 0 0 0 0   times 2^(127 - 7)
template <int EXPONENT_BITS, int MANTISSA_BITS>
DEVICE u32 widen_small_floats(u32 unmasked) {
    constexpr int MAGNITUDE_BITS = EXPONENT_BITS + MANTISSA_BITS;
    constexpr int MAGNITUDE_SHIFT = BF16_MANTISSA_BITS - MANTISSA_BITS;
    constexpr u32 MAGNITUDES = in_both_halves(((1 << MAGNITUDE_BITS) - 1) << MAGNITUDE_SHIFT);
    constexpr int SIGN_SHIFT = BF16_SIGN_BIT - MAGNITUDE_BITS;
    constexpr int EXPONENT_BIAS = (1 << (EXPONENT_BITS - 1)) - 1;

    const u32 moved =
        and_or(unmasked << MAGNITUDE_SHIFT, MAGNITUDES, (unmasked << SIGN_SHIFT) & BF16X2_SIGNS);
    return bf16x2_fma(moved, bf16x2_power_of_two(BF16_EXPONENT_BIAS - EXPONENT_BIAS), 0);
}

// A pair of floating-point weights of any width, before their scale.
DEVICE u32 float_pair(Codes& codes, int pair) {
    if (CODE == DENSE_BF16) return codes.pair(pair);
    if (!QUANTIZED) return to_bf16x2(codes.value(pair, 0), codes.value(pair, 1));
    if (CODE == E2M1) return widen_small_floats<2, 1>(unmasked_pair(codes, pair));
    return widen_small_floats<4, 3>(unmasked_pair(codes, pair));
}

// The middle of the range of affine codes. Subtracting it centres them on zero, which leaves the bias too
// small for its rounding to bf16 to matter. (`% 8` keeps the shift in range for dense weights.)
constexpr float MIDPOINT = CODE == AFFINE ? 1 << ((BITS - 1) % 8) : 0;

// A pair of affine codes, less MIDPOINT.
DEVICE u32 centred_pair(Codes& codes, int pair) {
    const u32 unmasked = unmasked_pair(codes, pair);
    if (BITS == 8) {
        // Only seven bits fit the mantissa, so the top one chooses between subtracting 128 and 256.
        const u32 subtrahend = and_or(~unmasked, BF16X2_EXPONENT_LOW_BITS, BF16X2_128);
        const u32 low_bits_plus_128 = and_or(unmasked, BF16X2_MANTISSAS, BF16X2_128);
        return bf16x2_fma(subtrahend, BF16X2_MINUS_ONE, low_bits_plus_128);
    }
    const bool two_planes = HIGH_BITS > 0;
    const u32 plus_128 =
        two_planes ? codes.pair(pair) | BF16X2_128 : and_or(unmasked, Codes::mask(BITS), BF16X2_128);
    // This is exact in bf16, which is the top half of an f32.
    const u32 offset = in_both_halves(__float_as_uint(-128.0f - MIDPOINT) >> 16);
    return bf16x2_fma(plus_128, BF16X2_ONE, offset);
}

// A lane's share of a tile, with its scale and bias applied. It pays if each weight is used many times.
DEVICE void dequantize(const u8* tile, u32 (&fragments)[PAIRS]) {
    Codes codes;
    codes.load(tile, lane_id());
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
        fragments[pair] = CODE == AFFINE ? centred_pair(codes, pair) : float_pair(codes, pair);
        if (!QUANTIZED) continue;
        const Scales scales = *scales_at(tile, lane_id(), pair_col(0, pair) / GROUP);
        const float scale = scale_of(scales, pair_half(pair));
        const float bias = fmaf(MIDPOINT, scale, bias_of(scales, pair_half(pair)));
        fragments[pair] = bf16x2_fma(fragments[pair], to_bf16x2(scale, scale), to_bf16x2(bias, bias));
    }
}
#endif
