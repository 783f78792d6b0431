// bf16 values, packed into words.
#pragma once
#include "common.cuh"

// What one load or store moves, and the padding that keeps the rows of shared memory in different banks.
constexpr int PIECE = 8;
typedef Pack<u32, PIECE / 2> Piece;

DEVICE u32 bf16_pair(float first, float second) {
  return f32_to_bf16_bits(first) | u32(f32_to_bf16_bits(second)) << 16;
}
