// Gated activations: the activation of a gate, times the value that it gates.
//
// GLU Variants Improve Transformer: https://arxiv.org/abs/2002.05202
// Gaussian Error Linear Units, with the tanh approximation: https://arxiv.org/abs/1606.08415
#ifndef GATE_CUH
#define GATE_CUH
#include "common.cuh"

enum Activation {
    UNGATED,
    SILU,
    GELU,
    GELU_TANH,
    SIGMOID,
    RELU,
    STEP,
    NORMAL_CDF,
    NORMAL_CDF_TANH,
    IDENTITY,
    ROOT_SIGMOID,
    LIMITED_SILU,
    CLAMPED_SILU
};

#ifndef VENDOR_NORMAL_CDF
DEVICE float normal_cdf(float x) {
    constexpr float SQRT_HALF = 0.70710678f;
    return 0.5f * (1.0f + erff(x * SQRT_HALF));
}
#endif

// The approximation has (1 + tanh z) / 2, which is the sigmoid of 2z.
DEVICE float normal_cdf_by_tanh(float x) {
    constexpr float TWICE_SQRT_2_OVER_PI = 1.5957691216f, CUBIC = 0.044715f;
    return sigmoid(TWICE_SQRT_2_OVER_PI * fmaf(CUBIC * x * x, x, x));
}

// Only CLAMPED_SILU, which is gpt-oss's activation, uses `alpha`. It and LIMITED_SILU use `limit`.
template <Activation KIND>
DEVICE float gated(float gate, float up, float alpha, float limit) {
    if (KIND == SILU) return gate * sigmoid(gate) * up;
    if (KIND == SIGMOID) return sigmoid(gate) * up;
    if (KIND == RELU) return (gate < 0 ? 0.0f : gate) * up;
    if (KIND == IDENTITY) return gate * up;
    if (KIND == ROOT_SIGMOID) {
        constexpr float MIN_MAGNITUDE = 1e-6f;
        const float sign = (gate > 0) - (gate < 0);
        return sigmoid(sign * sqrtf(fmaxf(fabsf(gate), MIN_MAGNITUDE))) * up;
    }
    if (KIND == GELU) return gate * normal_cdf(gate) * up;
    if (KIND == GELU_TANH) return gate * normal_cdf_by_tanh(gate) * up;
    if (KIND == NORMAL_CDF) return normal_cdf(gate) * up;
    if (KIND == NORMAL_CDF_TANH) return normal_cdf_by_tanh(gate) * up;
    if (KIND == STEP) return (gate > 0) * up;
    gate = fminf(gate, limit);
    up = fminf(fmaxf(up, -limit), limit);
    if (KIND == LIMITED_SILU) return gate * sigmoid(gate) * up;
    return gate * sigmoid(alpha * gate) * (up + 1.0f);
}

#endif
