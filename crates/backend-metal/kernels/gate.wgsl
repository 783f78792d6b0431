// Gated activations.
//
// Constants: GATE, one of those below.

const UNGATED = 0u;
const SILU = 1u;
const GELU = 2u;
const GELU_TANH = 3u;
const SIGMOID = 4u;
const CLAMPED_SILU = 5u;

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
fn normal_below(x: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
  let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  let tail = 0.5 * series * exp(-0.5 * x * x);
  return select(1.0 - tail, tail, x < 0.0);
}

fn gated(gate: f32, up: f32) -> f32 {
  if GATE == SILU { return gate * sigmoid(gate) * up; }
  if GATE == GELU { return gate * normal_below(gate) * up; }
  // (1 + tanh z) / 2 is the sigmoid of 2z.
  if GATE == GELU_TANH { return gate * sigmoid(1.5957691216 * fma(0.044715 * gate * gate, gate, gate)) * up; }
  if GATE == SIGMOID { return sigmoid(gate) * up; }
  let held = min(gate, args.limit);
  return held * sigmoid(args.alpha * held) * (clamp(up, -args.limit, args.limit) + 1.0);
}
