// Multiplies weight tiles by up to 8 input rows, without dequantizing them.
//
// The raw codes are the A operand of `mma` and the inputs are the 8 columns of B, so 8 rows cost no more than
// one. Scale and bias are applied once for each quantization group:
//
//   sum((scale * code + bias) * x) = scale * sum(code * x) + bias * sum(x)
//
// Affine codes are not even converted. Read as a bf16, the integer n is the subnormal n * 2^-133. The inputs
// are multiplied by 2^80 to keep the products in range, so the sums come out 2^53 times too small, and
// `normalized_sum` corrects that at the end.
//
// Defines: those of tile.cuh.
#ifndef GEMV_TILE_CUH
#define GEMV_TILE_CUH
#include "dequantize.cuh"

constexpr int SUBNORMAL_EXPONENT = 1 - BF16_EXPONENT_BIAS - BF16_MANTISSA_BITS;
constexpr int INPUT_EXPONENT = 80;

// A word of 4-bit codes is one A fragment. Each half of the word holds one element of every register:
//
//    15    12 11     8 7      4 3      0
//   +--------+--------+--------+--------+
//   |  a[3]  |  a[2]  |  a[1]  |  a[0]  |
//   +--------+--------+--------+--------+
//
// The high nibbles, a[1] and a[3], are masked where they lie, which saves a shift. They are half 1 of the
// tile, so that half's sums are 16 times larger.
constexpr int NIBBLE_BITS = 4;
constexpr u32 LOW_NIBBLES = in_both_halves(0x0f);
constexpr u32 HIGH_NIBBLES = in_both_halves(0xf0);

DEVICE u32 nibble_pair(Codes& codes, int pair) {
    const int byte = pair % A_REGISTERS / 2;
    // `% BITS` changes nothing for 4 bits. It keeps the index in range for the other widths.
    const u32 word = codes.word(pair / A_REGISTERS % BITS) >> (8 * byte);
    return word & (pair_half(pair) == 1 ? HIGH_NIBBLES : LOW_NIBBLES);
}

// One register of an A fragment, before scale and bias.
DEVICE u32 raw_pair(Codes& codes, int pair) {
    if (CODE != AFFINE) return float_pair(codes, pair);
    if (BITS == NIBBLE_BITS) return nibble_pair(codes, pair);
    return codes.pair(pair);
}

// The sums of one half of a tile are the true sums times two to this power.
DEVICE constexpr int sum_exponent(int half) {
    if (CODE != AFFINE) return 0;
    const bool in_high_nibble = BITS == NIBBLE_BITS && half == 1;
    return SUBNORMAL_EXPONENT + INPUT_EXPONENT + (in_high_nibble ? NIBBLE_BITS : 0);
}

DEVICE float normalized_sum(float sum, int half) {
    constexpr int F32_MANTISSA_BITS = 23;
    return sum * __int_as_float((BF16_EXPONENT_BIAS - sum_exponent(half)) << F32_MANTISSA_BITS);
}

// Readies one B fragment for affine codes. It adds the inputs to `input_sums`, which the bias will multiply,
// and then scales them up. The tensor cores do the adding, with a constant for A.
DEVICE void prepare_affine_inputs(u32* inputs, float (&input_sums)[C_REGISTERS]) {
    constexpr u32 HALF_0 = bf16x2_power_of_two(sum_exponent(0));
    constexpr u32 HALF_1 = bf16x2_power_of_two(sum_exponent(1));
    const u32 constants[A_REGISTERS] = {HALF_0, HALF_1, HALF_0, HALF_1};
    mma(input_sums, constants, inputs);
#pragma unroll
    for (int i = 0; i < B_REGISTERS; i++) {
        inputs[i] = bf16x2_fma(inputs[i], bf16x2_power_of_two(INPUT_EXPONENT), 0);
    }
}

// Adds one quantization group to `sums`.
DEVICE void add_group(const Scales* stored_scales, const float (&code_sums)[C_REGISTERS],
                      const float (&input_sums)[C_REGISTERS], float (&sums)[C_REGISTERS]) {
    float scale[2] = {1, 1};
    float bias[2];
    if (QUANTIZED) {
        const Scales scales = *stored_scales;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            scale[half] = scale_of(scales, half);
            bias[half] = bias_of(scales, half);
        }
    }
#pragma unroll
    for (int i = 0; i < C_REGISTERS; i++) {
        sums[i] = fmaf(scale[c_half(i)], code_sums[i], sums[i]);
        if (CODE == AFFINE) sums[i] = fmaf(bias[c_half(i)], input_sums[i], sums[i]);
    }
}

// Multiplies a grid of tiles, ROWS high and CHUNKS wide, and adds each row of it to its own `sums`. An `mma`
// must wait for the previous one of the same tile, so the tiles advance together to hide that latency.
//
// `tile_at(chunk, row)` is a tile in shared memory, and `input_at(chunk)` is this lane's `ldmatrix` row.
template <int CHUNKS, int ROWS, class TileAt, class InputAt>
DEVICE void multiply_tiles(TileAt tile_at, InputAt input_at, int lane, float (&sums)[ROWS][C_REGISTERS]) {
    constexpr int GROUP_K_STEPS = GROUP / MMA_K;
    constexpr int INPUT_REGISTERS = TILE_K_STEPS * B_REGISTERS;
    constexpr int INPUT_LOADS = INPUT_REGISTERS / LDMATRIX_COUNT;
    const auto for_each_tile = [](auto visit) {
#pragma unroll
        for (int i = 0; i < CHUNKS * ROWS; i++) {
            visit(i / ROWS, i % ROWS);
        }
    };

    u32 inputs[CHUNKS][INPUT_REGISTERS];
#pragma unroll
    for (int i = 0; i < CHUNKS * INPUT_LOADS; i++) {
        const int chunk = i / INPUT_LOADS;
        const int first_register = i % INPUT_LOADS * LDMATRIX_COUNT;
        ldmatrix(inputs[chunk] + first_register, input_at(chunk) + first_register * LDMATRIX_ROW_BYTES);
    }
    Codes codes[CHUNKS][ROWS];
    for_each_tile([&](int chunk, int row) { codes[chunk][row].load(tile_at(chunk, row), lane); });

#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        float code_sums[CHUNKS][ROWS][C_REGISTERS] = {};
        float input_sums[CHUNKS][C_REGISTERS] = {};
#pragma unroll
        for (int step = group * GROUP_K_STEPS; step < (group + 1) * GROUP_K_STEPS; step++) {
            if (CODE == AFFINE) {
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk++) {
                    prepare_affine_inputs(inputs[chunk] + step * B_REGISTERS, input_sums[chunk]);
                }
            }
            for_each_tile([&](int chunk, int row) {
                u32 weights[A_REGISTERS];
#pragma unroll
                for (int i = 0; i < A_REGISTERS; i++) {
                    weights[i] = raw_pair(codes[chunk][row], step * A_REGISTERS + i);
                }
                mma(code_sums[chunk][row], weights, inputs[chunk] + step * B_REGISTERS);
            });
        }
        for_each_tile([&](int chunk, int row) {
            const Scales* scales = scales_at(tile_at(chunk, row), lane, group);
            add_group(scales, code_sums[chunk][row], input_sums[chunk], sums[row]);
        });
    }
}
#endif
