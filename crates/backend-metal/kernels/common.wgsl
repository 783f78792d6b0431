// Helpers for every kernel.
//
// The host writes each kernel's constants, its `args` and its bindings ahead of this text. A value `x` comes with
// `x_at(row)`, the index of a row's first element, and `args.x_width`. An optional binding comes with `HAS_X`.
//
// No subgroup size is assumed, beyond the four lanes that WGSL promises. Metal compiles with fast math, so nothing
// here depends on an infinity or a NaN, and where two variants must give the same bytes, `plus` and `times` fix the
// order of a chain.

const NONE = 0xffffffffu;
// Below any real score, and far enough from the end of the range that two can be subtracted.
const NO_SCORE = -1e30f;

struct Thread {
  @builtin(workgroup_id) group: vec3u,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(num_subgroups) subgroups: u32,
  @builtin(subgroup_size) width: u32,
  @builtin(subgroup_invocation_id) lane: u32,
}

// A thread's place in its workgroup, numbered so that neighbours share a subgroup.
fn index_of(t: Thread) -> u32 { return t.subgroup * t.width + t.lane; }

fn ceil_div(a: u32, b: u32) -> u32 { return (a + b - 1u) / b; }

// Fast math regroups sums and products, but not an `fma`. No compiler can know that a step has rows, so these stay one.
fn plus(a: f32, b: f32) -> f32 { return fma(a, f32(min(args.rows, 1u)), b); }
fn times(a: f32, b: f32) -> f32 { return fma(a, b, bitcast<f32>(min(args.rows, 1u) << 31u)); }

// An integer that sorts as the float does, with both zeros alike.
fn ordered(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }

// `cap * tanh(x / cap)`, or `x` for a cap of zero. The built-in `tanh` overflows on some GPUs.
fn capped(x: f32, cap: f32) -> f32 {
  if cap == 0.0 { return x; }
  let z = x / cap;
  let square = z * z;
  let near_zero = z * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
  return cap * select(2.0 * sigmoid(2.0 * z) - 1.0, near_zero, square < 0.03);
}
