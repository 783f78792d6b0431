// The 16 x 16 x 16 bf16 matrix instruction of each architecture, behind one interface: WMMA on gfx11 and
// gfx12, and MFMA on gfx9. AMD's calculator prints any instruction's layout:
// https://github.com/ROCm/amd_matrix_instruction_calculator
//
// `mma` adds A times B transposed to an accumulator. A wave's lanes come in groups of 16, and lane i of every
// group works on row i of A, row i of B and column i of the accumulator.
//
// The lanes that hold row i of an operand:
//
//              k = 0       4           8           12         15
//              +-----------------------------------------------+
//     gfx11    |         lane i, and again lane i + 16         |   16 elements each
//              +-----------------------+-----------------------+
//     gfx12    |        lane i         |      lane i + 16      |    8 elements each
//              +-----------+-----------+-----------+-----------+
//     gfx9     |  lane i   |  i + 16   |  i + 32   |  i + 48   |    4 elements each
//              +-----------+-----------+-----------+-----------+
//
// The lanes that hold column i of the accumulator, by their group, so that 1 is lane i + 16:
//
//        row =  0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15
//              +-----------------------------------------------+
//     gfx11    |0  1  0  1  0  1  0  1  0  1  0  1  0  1  0  1 |    8 elements each
//     gfx12    |0  0  0  0  0  0  0  0  1  1  1  1  1  1  1  1 |    8 elements each
//     gfx9     |0  0  0  0  1  1  1  1  2  2  2  2  3  3  3  3 |    4 elements each
//              +-----------------------------------------------+
#pragma once
#include "bf16x8.cuh"

#ifdef __GFX11__
constexpr bool LANE_HOLDS_WHOLE_ROW = true;
#else
constexpr bool LANE_HOLDS_WHOLE_ROW = false;
#endif

constexpr int MMA_DIM = 16;
constexpr int ACCUMULATOR_ELEMENTS = MMA_DIM * MMA_DIM / WAVE_SIZE;
constexpr int OPERAND_ELEMENTS = LANE_HOLDS_WHOLE_ROW ? MMA_DIM : ACCUMULATOR_ELEMENTS;
constexpr int OPERAND_WORDS = OPERAND_ELEMENTS / 2;

// One lane's fragment of a 16 x 16 matrix.
typedef short Operand __attribute__((vector_size(OPERAND_ELEMENTS * sizeof(bf16))));
typedef float Accumulator __attribute__((vector_size(ACCUMULATOR_ELEMENTS * sizeof(float))));
typedef Pack<u32, OPERAND_WORDS> OperandWords;

// A whole wave must call this together.
DEVICE Accumulator mma(Operand a, Operand b, Accumulator accumulator) {
#if defined(__GFX11__)
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, accumulator);
#elif defined(__gfx1200__) || defined(__gfx1201__)
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, accumulator);
#elif defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, accumulator, 0, 0, 0);
#else
    // Such a target may be compiled for ahead of time, but never launches this.
    __builtin_trap();
#endif
}

// The i of the diagrams: the row of each operand, and the column of the accumulator, that this lane works on.
DEVICE int mma_lane() {
    return threadIdx.x % MMA_DIM;
}

DEVICE int mma_lane_group() {
    return wave_lane() / MMA_DIM;
}

// The row that one of this lane's accumulator elements is in.
DEVICE int accumulator_row(int element) {
    if (LANE_HOLDS_WHOLE_ROW) return 2 * element + mma_lane_group();
    return element + ACCUMULATOR_ELEMENTS * mma_lane_group();
}

// Loads this lane's fragment of an operand, given the 16 elements of row `mma_lane()`.
DEVICE Operand load_operand(const bf16* row) {
    const int first = mma_lane_group() * OPERAND_ELEMENTS % MMA_DIM;
    return __builtin_bit_cast(Operand, *(const OperandWords*)(row + first));
}

// An accumulator's transpose, rounded to bf16, as an operand.
DEVICE Operand transpose_to_operand(Accumulator accumulator) {
    OperandWords words;
#pragma unroll
    for (int i = 0; i < OPERAND_WORDS; i++) {
        if constexpr (LANE_HOLDS_WHOLE_ROW) {
            // One lane has the column's even rows and another its odd rows, and each needs them all.
            const u32 own_half = u32(f32_to_bf16_bits(accumulator[i])) << (mma_lane_group() * BF16_WIDTH);
            words.at[i] = own_half | shuffle_xor(own_half, MMA_DIM);
        } else {
            // The two diagrams above are the same, so nothing leaves its lane.
            words.at[i] = pack_bf16x2(accumulator[2 * i], accumulator[2 * i + 1]);
        }
    }
    return __builtin_bit_cast(Operand, words);
}
