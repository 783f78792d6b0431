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
// Defines: those of weights.cuh.
#ifndef DEQUANTIZE_CUH
#define DEQUANTIZE_CUH
#include "bf16x2.cuh"
#include "mma.cuh"
#include "weights.cuh"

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

constexpr bool SMALL_FLOATS = CODE == E2M1 || CODE == E4M3;
constexpr int SMALL_EXPONENT_BITS = CODE == E2M1 ? 2 : 4;
constexpr int SMALL_MANTISSA_BITS = CODE == E2M1 ? 1 : 3;
constexpr int SMALL_EXPONENT_BIAS = (1 << (SMALL_EXPONENT_BITS - 1)) - 1;
// `moved_pair` gives the true values times two to this power.
constexpr int MOVED_EXPONENT = SMALL_EXPONENT_BIAS - BF16_EXPONENT_BIAS;

// A pair of FP4 or FP8 codes, with their fields moved to where bf16 has them. Such a value is wrong only by
// the difference of the exponent biases, even if it is subnormal. For E4M3:
//
//   code   . . . . . . . . s e e e e m m m
//   bf16   s 0 0 0 0 e e e e m m m 0 0 0 0   times 2^(127 - 7)
DEVICE u32 moved_pair(Codes& codes, int pair) {
    constexpr int MAGNITUDE_BITS = SMALL_EXPONENT_BITS + SMALL_MANTISSA_BITS;
    constexpr int MAGNITUDE_SHIFT = BF16_MANTISSA_BITS - SMALL_MANTISSA_BITS;
    constexpr u32 MAGNITUDES = in_both_halves(((1 << MAGNITUDE_BITS) - 1) << MAGNITUDE_SHIFT);
    constexpr int SIGN_SHIFT = BF16_SIGN_BIT - MAGNITUDE_BITS;
    if (CODE == E2M1) {
        // The two shifted copies of an FP4 code don't overlap, so one multiplication makes both. It also
        // allows for the code's place in its byte.
        const int place = pair % 2 * (MAGNITUDE_BITS + 1);
        const u32 masked = unmasked_pair(codes, pair / 2 * 2) & (Codes::mask(MAGNITUDE_BITS + 1) << place);
        return masked * (((1 << MAGNITUDE_SHIFT) + (1 << SIGN_SHIFT)) >> place) & (MAGNITUDES | BF16X2_SIGNS);
    }
    const u32 unmasked = unmasked_pair(codes, pair);
    return and_or(unmasked << MAGNITUDE_SHIFT, MAGNITUDES, (unmasked << SIGN_SHIFT) & BF16X2_SIGNS);
}

// A pair of floating-point weights of any width, before their scale.
DEVICE u32 float_pair(Codes& codes, int pair) {
    if (CODE == DENSE_BF16) return codes.pair(pair);
    if (!QUANTIZED) return to_bf16x2(codes.value(pair, 0), codes.value(pair, 1));
    return bf16x2_fma(moved_pair(codes, pair), bf16x2_power_of_two(-MOVED_EXPONENT), 0);
}

// A pair of affine codes, less MIDPOINT. That centres them on zero, which leaves their bias too small
// for its rounding to bf16 to matter.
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
#endif
