// Multiplies weight tiles by up to 8 input rows, without dequantizing them.
//
// The raw codes are the A operand of `mma` and the inputs are the 8 columns of B, so 8 rows cost no more than
// one. Scale and bias are applied once for each quantization group:
//
//   sum((scale * code + bias) * x) = scale * sum(code * x) + bias * sum(x)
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

constexpr u32 INPUT_FACTOR = bf16x2_power_of_two(INPUT_EXPONENT);

// Readies one B fragment for raw codes, by multiplying it by `factor`. For integer ones it also adds the
// inputs to `input_sums`. The tensor cores do the adding, with a constant code for A: one, for a stored bias
// to multiply, or else the negative of the symmetric code for zero.
DEVICE void prepare_inputs(u32* inputs, u32 factor, float (&input_sums)[C_REGISTERS]) {
    constexpr u32 CODE_PAIR = in_both_halves(CODE == SYMMETRIC ? u32(MIDPOINT) : 1);
    constexpr u32 SIGNS = CODE == SYMMETRIC ? BF16X2_SIGNS : 0;
    constexpr u32 HALF_0 = CODE_PAIR | SIGNS, HALF_1 = CODE_PAIR << raw_pair_shift(1) | SIGNS;
    const u32 constants[A_REGISTERS] = {HALF_0, HALF_1, HALF_0, HALF_1};
#pragma unroll
    for (int i = 0; i < B_REGISTERS; i++) {
        inputs[i] = bf16x2_fma(inputs[i], factor, 0);
    }
    if (INTEGER_CODES) mma(input_sums, constants, inputs);
}

template <class T>
constexpr bool IS_BF16 = false;
template <>
constexpr bool IS_BF16<bf16> = true;
// Whether a row's scale and bias are the two halves of a word.
constexpr bool BF16_SCALE_AND_BIAS = CODE == AFFINE && IS_BF16<SCALE> && !TWO_LEVELS;

// Adds one quantization group to `sums`.
DEVICE void add_group(const TileScales& scales, int group, const float (&code_sums)[C_REGISTERS],
                      const float (&input_sums)[C_REGISTERS], float (&sums)[C_REGISTERS]) {
#pragma unroll
    for (int i = 0; i < C_REGISTERS; i++) {
        float scale = scales.scale(group, c_half(i)), bias = scales.bias(group, c_half(i));
        if constexpr (BF16_SCALE_AND_BIAS) {
            // Widened one by one, each bias would take three instructions.
            const u32 word = ((const u32*)&scales.stored[group])[c_half(i)];
            scale = __uint_as_float(word << 16);
            bias = __uint_as_float(word & 0xffff0000);
        }
        sums[i] = fmaf(scale, CODE == SYMMETRIC ? code_sums[i] + input_sums[i] : code_sums[i], sums[i]);
        if (CODE == AFFINE) sums[i] = fmaf(bias, input_sums[i], sums[i]);
    }
}

// In these formats, each group of a tile is summed apart until the end, as gemv_spread.cuh needs.
constexpr int SUM_PARTS = TWO_LEVELS || GROUPS == 2 ? GROUPS : 1;
typedef float PartSums[SUM_PARTS][C_REGISTERS];

DEVICE float join_parts(const PartSums& parts, int i) {
    if (SUM_PARTS == 1) return parts[0][i];
    const float first_two = parts[0][i] + parts[1 % SUM_PARTS][i];
    return SUM_PARTS == 2 ? first_two : first_two + (parts[2 % SUM_PARTS][i] + parts[3 % SUM_PARTS][i]);
}

// A lane's share of a grid of tiles, ROWS high and CHUNKS wide, and of their inputs. An `mma` must wait for
// the previous one of the same tile, so the tiles advance together to hide that latency.
template <int CHUNKS, int ROWS>
struct TileOperands {
    static constexpr int INPUT_REGISTERS = TILE_K_STEPS * B_REGISTERS;

    u32 inputs[CHUNKS][INPUT_REGISTERS];
    Codes codes[CHUNKS][ROWS];

    // `tile_at(chunk, row)` is a tile in shared memory, and `input_at(chunk)` is this lane's `ldmatrix` row.
    template <class TileAt, class InputAt>
    DEVICE TileOperands(TileAt tile_at, InputAt input_at, int lane) {
        constexpr int INPUT_LOADS = INPUT_REGISTERS / LDMATRIX_COUNT;
#pragma unroll
        for (int i = 0; i < CHUNKS * INPUT_LOADS; i++) {
            const int chunk = i / INPUT_LOADS;
            const int first_register = i % INPUT_LOADS * LDMATRIX_COUNT;
            ldmatrix(inputs[chunk] + first_register, input_at(chunk) + first_register * LDMATRIX_ROW_BYTES);
        }
        for_each_tile([&](int chunk, int row) { codes[chunk][row].load(tile_at(chunk, row), lane); });
    }

    template <class Visit>
    DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
        for (int i = 0; i < CHUNKS * ROWS; i++) {
            visit(i / ROWS, i % ROWS);
        }
    }

    // Does one step along K.
    DEVICE void multiply(int step, u32 input_factor, float (&code_sums)[CHUNKS][ROWS][C_REGISTERS],
                         float (&input_sums)[CHUNKS][C_REGISTERS]) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS && QUANTIZED; chunk++) {
            prepare_inputs(inputs[chunk] + step * B_REGISTERS, input_factor, input_sums[chunk]);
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
};

// Multiplies such a grid, and adds each row of it to its own `sums`.
template <int CHUNKS, int ROWS, class TileAt, class InputAt>
DEVICE void multiply_tiles(TileAt tile_at, InputAt input_at, int lane, PartSums (&sums)[ROWS]) {
    constexpr int GROUP_K_STEPS = GROUP / MMA_K;
    TileOperands<CHUNKS, ROWS> operands(tile_at, input_at, lane);
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        float code_sums[CHUNKS][ROWS][C_REGISTERS] = {};
        float input_sums[CHUNKS][C_REGISTERS] = {};
#pragma unroll
        for (int step = group * GROUP_K_STEPS; step < (group + 1) * GROUP_K_STEPS; step++) {
            operands.multiply(step, INPUT_FACTOR, code_sums, input_sums);
        }
        operands.for_each_tile([&](int chunk, int row) {
            TileScales scales;
            scales.load(tile_at(chunk, row), lane);
            add_group(scales, group, code_sums[chunk][row], input_sums[chunk], sums[row][group % SUM_PARTS]);
        });
    }
}

// The same, with sums in the order of the chunks however many there are.
template <int CHUNKS, int ROWS, class TileAt, class InputAt>
DEVICE void multiply_run(TileAt tile_at, InputAt input_at, int lane, PartSums (&sums)[ROWS]) {
    // Chunks that advance together add their groups in turn, so they may do that only if each group of a
    // chunk has a sum of its own.
    constexpr int TOGETHER = GROUPS == SUM_PARTS ? CHUNKS : 1;
#pragma unroll
    for (int first = 0; first < CHUNKS; first += TOGETHER) {
        multiply_tiles<TOGETHER>([&](int chunk, int row) { return tile_at(first + chunk, row); },
                                 [&](int chunk) { return input_at(first + chunk); }, lane, sums);
    }
}
#endif
