// Gated activations, such as SwiGLU and GeGLU (https://arxiv.org/abs/2002.05202).
//
// Constants from the host:
//   ACTIVATION   one of those below

const UNGATED = 0u;
const SILU = 1u;
const GELU = 2u;
const GELU_TANH = 3u;
const SIGMOID = 4u;
const RELU = 5u;
const IDENTITY = 6u;
const ROOT_SIGMOID = 7u;
const LIMITED_SILU = 8u;
const CLAMPED_SILU = 9u;
const STEP = 10u;
const NORMAL_CDF = 11u;
const NORMAL_CDF_TANH = 12u;

// The standard normal distribution function, by formula 7.1.26 for `erf` in Abramowitz and Stegun's Handbook of
// Mathematical Functions.
fn normal_cdf(x: f32) -> f32 {
  const SQRT_HALF = 0.70710678;
  let t = 1.0 / (1.0 + 0.3275911 * SQRT_HALF * abs(x));
  let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  let tail = 0.5 * series * exp(-0.5 * x * x);
  return select(1.0 - tail, tail, x < 0.0);
}

// The tanh approximation to it from the GELU paper (https://arxiv.org/abs/1606.08415), using the fact that
// (1 + tanh z) / 2 is the sigmoid of 2z.
fn normal_cdf_by_tanh(x: f32) -> f32 {
  const TWICE_SQRT_2_OVER_PI = 1.5957691216;
  const CUBIC_COEFFICIENT = 0.044715;
  return sigmoid(TWICE_SQRT_2_OVER_PI * fma(CUBIC_COEFFICIENT * x * x, x, x));
}

fn gated_activation(gate: f32, up: f32) -> f32 {
  if ACTIVATION == SILU { return gate * sigmoid(gate) * up; }
  if ACTIVATION == GELU { return gate * normal_cdf(gate) * up; }
  if ACTIVATION == GELU_TANH { return gate * normal_cdf_by_tanh(gate) * up; }
  if ACTIVATION == SIGMOID { return sigmoid(gate) * up; }
  if ACTIVATION == RELU { return select(gate, 0.0, gate < 0.0) * up; }
  if ACTIVATION == STEP { return select(0.0, up, gate > 0.0); }
  if ACTIVATION == NORMAL_CDF { return normal_cdf(gate) * up; }
  if ACTIVATION == NORMAL_CDF_TANH { return normal_cdf_by_tanh(gate) * up; }
  if ACTIVATION == IDENTITY { return gate * up; }
  if ACTIVATION == ROOT_SIGMOID { return sigmoid(sign(gate) * sqrt(max(abs(gate), 1e-6))) * up; }
  let clamped = min(gate, args.limit);
  if ACTIVATION == LIMITED_SILU { return clamped * sigmoid(clamped) * clamp(up, -args.limit, args.limit); }
  // CLAMPED_SILU, which gpt-oss uses.
  return clamped * sigmoid(args.alpha * clamped) * (clamp(up, -args.limit, args.limit) + 1.0);
}
