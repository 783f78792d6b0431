// bf16 values, packed two to a word and eight to a 16-byte load or store.
#pragma once
#include "common.cuh"

constexpr int BF16_WIDTH = 16;
constexpr int VECTOR_ELEMENTS = 8;
constexpr int VECTOR_WORDS = VECTOR_ELEMENTS / 2;
typedef Pack<u32, VECTOR_WORDS> Bf16x8;

// Rows of LDS, which is AMD's shared memory, are padded by one vector so that they start in different banks.
constexpr int LDS_PADDING = VECTOR_ELEMENTS;

DEVICE u32 pack_bf16x2(float low, float high) {
    return f32_to_bf16_bits(low) | (u32(f32_to_bf16_bits(high)) << BF16_WIDTH);
}
