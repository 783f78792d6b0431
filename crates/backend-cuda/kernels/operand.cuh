// A tile's codes as the bf16 operand of a matrix instruction, made with bit tricks rather than conversions.
#pragma once
#include "ptx.cuh"
#include "tile.cuh"

// An affine operand is its code plus this. In bf16, 128 + n has n for its mantissa.
constexpr float CODE_OFFSET = BITS == 8 ? -128.0f : 128.0f;
constexpr u32 PAIR_OF_128 = 0x43004300, PAIR_OF_ONE = 0x3f803f80, PAIR_OF_MINUS_ONE = 0xbf80bf80;

// A pair before scale and bias.
DEVICE u32 raw_pair(Codes& codes, int p) {
  if (CODE == DENSE_BF16) return codes.pair(p);
  if (!QUANTIZED) return to_pair(codes.value(p, 0), codes.value(p, 1));
  if (HIGH_BITS > 0) return codes.pair(p) | PAIR_OF_128;
  const u32 bits = codes.word(p * BITS / 16 % BITS) >> (p * BITS % 16);
  // A small float's bits, placed in a bf16, are off only by a power of two: 2^126 and 2^120 mend that.
  if (CODE == E2M1) return pair_fma(and_or(bits << 6, 0x01c001c0, bits << 12 & 0x80008000), 0x7e807e80, 0);
  if (CODE == E4M3) return pair_fma(and_or(bits << 4, 0x07f007f0, bits << 8 & 0x80008000), 0x7b807b80, 0);
  if (BITS < 8) return and_or(bits, Codes::mask(BITS), PAIR_OF_128);
  // Eight bits don't fit the mantissa, so the top one chooses between taking away 128 and 256.
  return pair_fma(and_or(~bits, 0x00800080, PAIR_OF_128), PAIR_OF_MINUS_ONE, and_or(bits, 0x007f007f, PAIR_OF_128));
}

// A lane's share of a tile with scale and bias applied, for kernels that use each weight many times.
DEVICE void dequantize(const u8* tile, u32 (&operand)[PAIRS]) {
  // Codes are centred on zero first, which leaves the bias too small for its rounding to matter.
  constexpr float CENTRE = CODE == AFFINE ? 1 << (BITS - 1) % 8 : 0;
  Codes codes;
  codes.load(tile, lane_id());
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
    operand[p] = raw_pair(codes, p);
    if (!QUANTIZED) continue;
    const Scales scales = *scales_at(tile, lane_id(), pair_col(0, p) / GROUP);
    const float scale = scale_of(scales, pair_half(p)), bias = fmaf(CENTRE, scale, bias_of(scales, pair_half(p)));
    if (CODE == AFFINE && BITS < 8) {
      constexpr float SHIFT = -CODE_OFFSET - CENTRE;
      operand[p] = pair_fma(operand[p], PAIR_OF_ONE, __float_as_uint(SHIFT) / 0x10000 * 0x10001);
    }
    operand[p] = pair_fma(operand[p], to_pair(scale, scale), to_pair(bias, bias));
  }
}
