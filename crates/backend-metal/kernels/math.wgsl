// Scalar helpers. Metal compiles with fast math, so no kernel may depend on an infinity or a NaN.

// An index or a token that is absent.
const NONE = 0xffffffffu;
const WORD_BITS = 32u;

// An f32:  | sign: 1 bit | exponent: 8 bits | fraction: 23 bits |
const F32_SIGN_SHIFT = 31u;
const F32_SIGN_MASK = 0x80000000u;
const F32_EXPONENT_MASK = 0x7f800000u;
const F32_EXPONENT_BIAS = 127u;
const F32_FRACTION_BITS = 23u;

// Stands for minus infinity. It is below any real score, and two of them can be subtracted without overflow.
const NO_SCORE = -1e30f;
// The exponential of anything up to this is finite, with room to spare for a sum.
const MAX_EXP_ARGUMENT = 80.0;
// The least magnitude that a scale is computed from, so that a row of zeros is never divided by zero.
const MIN_ABSMAX = 1e-30;

fn ceil_div(a: u32, b: u32) -> u32 {
  return (a + b - 1u) / b;
}

fn max_component(values: vec4f) -> f32 {
  return max(max(values.x, values.y), max(values.z, values.w));
}

// The indices of four elements that start at `first`.
fn indices_from(first: u32) -> vec4u {
  return first + vec4u(0u, 1u, 2u, 3u);
}

// One, in a form that no compiler can fold, since it cannot know that every step has rows.
fn opaque_one() -> u32 {
  return min(args.rows, 1u);
}

// Fast math may reassociate sums and products, but not an `fma`. So where two variants of a kernel must be
// bit-identical, these two functions fix the order of operations, as `a * 1.0 + b` and `a * b + -0.0`.
fn strict_add(a: f32, b: f32) -> f32 {
  return fma(a, f32(opaque_one()), b);
}

fn strict_mul(a: f32, b: f32) -> f32 {
  return fma(a, b, bitcast<f32>(opaque_one() << F32_SIGN_SHIFT));
}

// An integer that sorts as the float does. Both zeros have the same key.
fn sort_key(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let is_negative = bits > F32_SIGN_MASK;
  return select(bits | F32_SIGN_MASK, ~bits, is_negative);
}

fn is_finite(x: f32) -> bool {
  return (bitcast<u32>(x) & F32_EXPONENT_MASK) != F32_EXPONENT_MASK;
}

fn sigmoid(x: f32) -> f32 {
  return 1.0 / (1.0 + exp(min(-x, MAX_EXP_ARGUMENT)));
}

// A score's term in a softmax whose greatest score counts as one.
fn share_of(score: f32, greatest: f32) -> f32 {
  return select(exp(max(score - greatest, -MAX_EXP_ARGUMENT)), 0.0, score == NO_SCORE);
}

// Soft-capping, `cap * tanh(x / cap)`, as in Gemma 2 (https://arxiv.org/abs/2408.00118). A cap of zero means none.
//
// The built-in `tanh` overflows on some GPUs, so this goes through the sigmoid. That form loses precision near zero,
// where the Taylor series takes over.
fn softcap(x: f32, cap: f32) -> f32 {
  const SERIES_LIMIT = 0.03;
  if cap == 0.0 { return x; }
  let z = x / cap;
  let square = z * z;
  let series = z * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
  return cap * select(2.0 * sigmoid(2.0 * z) - 1.0, series, square < SERIES_LIMIT);
}

// The built-in logarithm is too coarse near one, so there the Taylor series takes over.
fn softplus(x: f32) -> f32 {
  const SERIES_LIMIT = 0.03;
  let e = exp(-abs(x));
  let series = e * (1.0 - e * (1.0 / 2.0 - e * (1.0 / 3.0 - e / 4.0)));
  return max(x, 0.0) + select(log(1.0 + e), series, e < SERIES_LIMIT);
}
