// Gated activations.
#ifndef GATE_CUH
#define GATE_CUH
#include "common.cuh"

enum Activation { UNGATED, SILU, GELU, GELU_TANH, SIGMOID, CLAMPED_SILU };

// `alpha` and `limit` belong to CLAMPED_SILU.
template <Activation KIND> DEVICE float gated(float gate, float up, float alpha, float limit) {
  if (KIND == SILU) return gate * sigmoid(gate) * up;
  if (KIND == GELU) return 0.5f * gate * (1.0f + erff(gate * 0.70710678f)) * up;
  // (1 + tanh z) / 2 is the sigmoid of 2z.
  if (KIND == GELU_TANH) return gate * sigmoid(1.5957691216f * fmaf(0.044715f * gate * gate, gate, gate)) * up;
  if (KIND == SIGMOID) return sigmoid(gate) * up;
  gate = fminf(gate, limit);
  return gate * sigmoid(alpha * gate) * (fminf(fmaxf(up, -limit), limit) + 1.0f);
}
#endif
