// The 16 x 16 x 16 bf16 matrix instruction of each architecture, behind one interface.
//
// `multiply` adds A times B transposed to the sums. A lane holds part of row `lane % 16` of both A and B, and
// some of column `lane % 16` of the sums. A whole wave must call it together.
#pragma once
#include "piece.cuh"

// On gfx11 each half of a wave holds whole rows. Elsewhere the lanes that share a row divide it.
#ifdef __GFX11__
constexpr bool WHOLE_ROWS = true;
#else
constexpr bool WHOLE_ROWS = false;
#endif

constexpr int SIDE = 16;
constexpr int SUMS = SIDE * SIDE / WAVE, HELD = WHOLE_ROWS ? SIDE : SUMS;
typedef short Operand __attribute__((vector_size(2 * HELD)));
typedef float Sums __attribute__((vector_size(4 * SUMS)));

DEVICE Sums multiply(Operand a, Operand b, Sums sums) {
#if defined(__GFX11__)
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, sums);
#elif defined(__gfx1200__) || defined(__gfx1201__)
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, sums);
#elif defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, 0, 0, 0);
#else
  // Such a target may be compiled for ahead of time, but never launches this.
  __builtin_trap();
#endif
}

DEVICE int wave_id() { return threadIdx.x / WAVE; }
// The row of each operand, and the column of the sums, that this lane has a part of.
DEVICE int own_line() { return threadIdx.x % SIDE; }
DEVICE int sum_row(int i) { return WHOLE_ROWS ? 2 * i + wave_lane() / SIDE : i + SUMS * (wave_lane() / SIDE); }

// Takes this lane's part of its own row of 16.
DEVICE Operand load_operand(const bf16* row) {
  return __builtin_bit_cast(Operand, *(const Pack<u32, HELD / 2>*)(row + wave_lane() / SIDE * HELD % SIDE));
}

// The transpose of some sums, as an operand.
DEVICE Operand transposed(Sums sums) {
  Pack<u32, HELD / 2> words;
#pragma unroll
  for (int i = 0; i < HELD / 2; i++) {
    if constexpr (WHOLE_ROWS) {
      const u32 own = u32(f32_to_bf16_bits(sums[i])) << wave_lane() / SIDE * 16;
      words.at[i] = own | shuffle_xor(own, SIDE);
    } else {
      words.at[i] = bf16_pair(sums[2 * i], sums[2 * i + 1]);
    }
  }
  return __builtin_bit_cast(Operand, words);
}
