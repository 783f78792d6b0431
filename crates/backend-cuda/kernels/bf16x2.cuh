// Two bf16 values in one word, which is how the tensor cores take their operands.
//
//    31  30      23 22     16  15  14       7 6       0
//   +---+----------+---------+---+----------+---------+
//   | s | exponent | mantissa| s | exponent | mantissa|
//   +---+----------+---------+---+----------+---------+
//    the second value         the first value
#ifndef BF16X2_CUH
#define BF16X2_CUH
#include "common.cuh"

constexpr int BF16_MANTISSA_BITS = 7;
constexpr int BF16_SIGN_BIT = 15;
// f32 has the same bias.
constexpr int BF16_EXPONENT_BIAS = 127;

DEVICE constexpr u32 in_both_halves(u32 bits) {
    return bits * 0x00010001;
}

DEVICE constexpr u32 bf16x2_power_of_two(int exponent) {
    return in_both_halves((BF16_EXPONENT_BIAS + exponent) << BF16_MANTISSA_BITS);
}

constexpr u32 BF16X2_SIGNS = in_both_halves(1 << BF16_SIGN_BIT);
constexpr u32 BF16X2_MANTISSAS = in_both_halves((1 << BF16_MANTISSA_BITS) - 1);
// The lowest bit of each exponent, which is also the top bit of each half's low byte.
constexpr u32 BF16X2_EXPONENT_LOW_BITS = in_both_halves(1 << BF16_MANTISSA_BITS);

constexpr u32 BF16X2_ONE = bf16x2_power_of_two(0);
constexpr u32 BF16X2_MINUS_ONE = BF16X2_ONE | BF16X2_SIGNS;
// With an integer n below 128 for its mantissa this is 128 + n, and with its exponent's lowest bit set it is
// 256. So integers become bf16 with one logical instruction and one subtraction, as in
// Kim et al., "Who Says Elephants Can't Run" (https://arxiv.org/abs/2211.10017).
constexpr u32 BF16X2_128 = bf16x2_power_of_two(BF16_MANTISSA_BITS);
constexpr u32 BF16X2_MINUS_128 = BF16X2_128 | BF16X2_SIGNS;

DEVICE u32 to_bf16x2(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// Computes `a * b + c` in each half.
DEVICE u32 bf16x2_fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
#endif
