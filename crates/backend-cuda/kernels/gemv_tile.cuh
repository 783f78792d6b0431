// Multiplies weight tiles by up to 8 input rows, without dequantizing them.
//
// The raw codes are the A operand of `mma` and the inputs are the 8 columns of B, so 8 rows cost no more than
// one. Scale and bias are applied once for each quantization group:
//
//   sum((scale * code + bias) * x) = scale * sum(code * x) + bias * sum(x)
//
// A symmetric code's bias is a fixed multiple of its scale, so its sums simply start from that multiple of sum(x).
//
// Integer codes are not even converted. Read as a bf16, the integer n is the subnormal n * 2^-133. The inputs
// are multiplied by 2^80 to keep the products in range, so the sums come out 2^53 times too small, and
// `normalized_sum` corrects that at the end. FP4 and FP8 codes are left too small in the same way.
//
// Defines: those of weights.cuh.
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
    if (SMALL_FLOATS) return moved_pair(codes, pair);
    if (!INTEGER_CODES) return float_pair(codes, pair);
    if (BITS == NIBBLE_BITS) return nibble_pair(codes, pair);
    return codes.pair(pair);
}

// The bits by which the raw codes of one half of a tile are shifted up.
DEVICE constexpr int raw_pair_shift(int half) {
    return BITS == NIBBLE_BITS && half == 1 ? NIBBLE_BITS : 0;
}

// The sums of one half of a tile are the true sums times two to this power.
DEVICE constexpr int sum_exponent(int half) {
    if (SMALL_FLOATS) return MOVED_EXPONENT + INPUT_EXPONENT;
    return INTEGER_CODES ? SUBNORMAL_EXPONENT + INPUT_EXPONENT + raw_pair_shift(half) : 0;
}

DEVICE float power_of_two(int exponent) {
    constexpr int F32_MANTISSA_BITS = 23;
    return __int_as_float((BF16_EXPONENT_BIAS + exponent) << F32_MANTISSA_BITS);
}

DEVICE float normalized_sum(float sum, int half) {
    return sum * power_of_two(-sum_exponent(half));
}

// A power of two in both halves of a word. For a symmetric code it is also multiplied by -MIDPOINT, which is its
// bias in units of its scale.
DEVICE constexpr u32 times_bias_factor(int exponent) {
    if (CODE == SYMMETRIC) return bf16x2_power_of_two(exponent + BITS - 1) | BF16X2_SIGNS;
    return bf16x2_power_of_two(exponent);
}

// Readies one B fragment for raw codes, by scaling it up. For integer ones it first adds the inputs to
// `input_sums`, which the bias will multiply. The tensor cores do the adding, with a constant for A.
DEVICE void prepare_inputs(u32* inputs, float (&input_sums)[C_REGISTERS]) {
    constexpr u32 HALF_0 = times_bias_factor(sum_exponent(0)), HALF_1 = times_bias_factor(sum_exponent(1));
    const u32 constants[A_REGISTERS] = {HALF_0, HALF_1, HALF_0, HALF_1};
    if (INTEGER_CODES) mma(input_sums, constants, inputs);
#pragma unroll
    for (int i = 0; i < B_REGISTERS; i++) {
        inputs[i] = bf16x2_fma(inputs[i], bf16x2_power_of_two(INPUT_EXPONENT), 0);
    }
}

template <class T>
constexpr bool IS_BF16 = false;
template <>
constexpr bool IS_BF16<bf16> = true;
// Whether a row's scale and bias are the two halves of a word.
constexpr bool BF16_SCALE_AND_BIAS = CODE == AFFINE && IS_BF16<SCALE> && !TWO_LEVELS;

// Adds one quantization group to `sums`.
DEVICE void add_group(Tile tile, int lane, int group, const float (&code_sums)[C_REGISTERS],
                      const float (&input_sums)[C_REGISTERS], float (&sums)[C_REGISTERS]) {
    float scale[2] = {1, 1};
    float bias[2];
    if (BF16_SCALE_AND_BIAS) {
        // Widened one by one, each bias would take three instructions.
        const auto words = *(const Pack<u32, 2>*)scales_at(tile, lane, group);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            scale[half] = __uint_as_float(words.at[half] << 16);
            bias[half] = __uint_as_float(words.at[half] & 0xffff0000);
        }
    } else if (QUANTIZED) {
        TileScales scales;
        scales.load(tile, lane);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            scale[half] = scales.scale(group, half);
            bias[half] = scales.bias(group, half);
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
        const auto prepare = [&](int step) {
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                prepare_inputs(inputs[chunk] + step * B_REGISTERS, input_sums[chunk]);
            }
        };
        if (CODE == SYMMETRIC) {
#pragma unroll
            for (int step = 0; step < GROUP_K_STEPS; step++) {
                prepare(group * GROUP_K_STEPS + step);
            }
            for_each_tile([&](int chunk, int row) {
#pragma unroll
                for (int i = 0; i < C_REGISTERS; i++) {
                    code_sums[chunk][row][i] = input_sums[chunk][i];
                }
            });
        }
#pragma unroll
        for (int step = group * GROUP_K_STEPS; step < (group + 1) * GROUP_K_STEPS; step++) {
            if (QUANTIZED && CODE != SYMMETRIC) prepare(step);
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
            add_group(tile_at(chunk, row), lane, group, code_sums[chunk][row], input_sums[chunk], sums[row]);
        });
    }
}

// The same, with sums in the order of the chunks however many there are.
template <int CHUNKS, int ROWS, class TileAt, class InputAt>
DEVICE void multiply_run(TileAt tile_at, InputAt input_at, int lane, float (&sums)[ROWS][C_REGISTERS]) {
    // Chunks that advance together add their groups in turn, so they may do that only if a chunk is one
    // group.
    constexpr int TOGETHER = GROUPS == 1 ? CHUNKS : 1;
#pragma unroll
    for (int first = 0; first < CHUNKS; first += TOGETHER) {
        multiply_tiles<TOGETHER>([&](int chunk, int row) { return tile_at(first + chunk, row); },
                                 [&](int chunk) { return input_at(first + chunk); }, lane, sums);
    }
}
#endif
