// A tile's codes as the bf16 operand of a matrix instruction, made with bit tricks rather than conversions.
#pragma once
#include "ptx.cuh"
#include "tile.cuh"

constexpr u32 PAIR_OF_128 = 0x43004300, PAIR_OF_ONE = 0x3f803f80, PAIR_OF_MINUS_ONE = 0xbf80bf80;

// The pair's bits at the bottom of each half, with others above them.
DEVICE u32 unmasked_pair(Codes& codes, int p) { return codes.word(p * BITS / 16 % BITS) >> (p * BITS % 16); }

// A pair of floats of any width, before their scale.
DEVICE u32 float_pair(Codes& codes, int p) {
  if (CODE == DENSE_BF16) return codes.pair(p);
  if (!QUANTIZED) return to_pair(codes.value(p, 0), codes.value(p, 1));
  // A small float's bits, placed in a bf16, are off only by a power of two: 2^126 and 2^120 mend that.
  const u32 bits = unmasked_pair(codes, p);
  if (CODE == E2M1) return pair_fma(and_or(bits << 6, 0x01c001c0, bits << 12 & 0x80008000), 0x7e807e80, 0);
  return pair_fma(and_or(bits << 4, 0x07f007f0, bits << 8 & 0x80008000), 0x7b807b80, 0);
}

// Affine codes are centred on zero, which leaves the bias too small for its rounding to matter.
constexpr float CENTRE = CODE == AFFINE ? 1 << (BITS - 1) % 8 : 0;

// A pair of affine codes, less CENTRE. In bf16, 128 + n has n for its mantissa.
DEVICE u32 centred_pair(Codes& codes, int p) {
  const u32 bits = unmasked_pair(codes, p);
  if (BITS == 8) {
    // Eight bits don't fit the mantissa, so the top one chooses between taking away 128 and 256.
    return pair_fma(and_or(~bits, 0x00800080, PAIR_OF_128), PAIR_OF_MINUS_ONE, and_or(bits, 0x007f007f, PAIR_OF_128));
  }
  const u32 raised = HIGH_BITS > 0 ? codes.pair(p) | PAIR_OF_128 : and_or(bits, Codes::mask(BITS), PAIR_OF_128);
  return pair_fma(raised, PAIR_OF_ONE, __float_as_uint(-128.0f - CENTRE) / 0x10000 * 0x10001);
}

// A lane's share of a tile with scale and bias applied, for kernels that use each weight many times.
DEVICE void dequantize(const u8* tile, u32 (&operand)[PAIRS]) {
  Codes codes;
  codes.load(tile, lane_id());
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
    operand[p] = CODE == AFFINE ? centred_pair(codes, p) : float_pair(codes, p);
    if (!QUANTIZED) continue;
    const Scales scales = *scales_at(tile, lane_id(), pair_col(0, p) / GROUP);
    const float scale = scale_of(scales, pair_half(p)), bias = fmaf(CENTRE, scale, bias_of(scales, pair_half(p)));
    operand[p] = pair_fma(operand[p], to_pair(scale, scale), to_pair(bias, bias));
  }
}
