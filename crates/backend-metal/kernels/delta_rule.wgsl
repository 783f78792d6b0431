// The gated delta rule. The grid is rows, value heads and runs of columns. A state's columns are independent, so
// four neighbouring lanes keep one in registers through a whole span. Only a span's first row has work.
//
// Constants: KEY_DIM and VALUE_DIM; EACH, the elements of a key that a lane takes.
#include "step.wgsl"

fn softplus(x: f32) -> f32 {
  let e = exp(-abs(x));
  // The built-in logarithm is too coarse near one.
  let near_zero = e * (1.0 - e * (1.0 / 2.0 - e * (1.0 / 3.0 - e / 4.0)));
  return max(x, 0.0) + select(log(1.0 + e), near_zero, e < 0.03);
}

fn team_sum(value: vec3f) -> vec3f {
  let pairs = value + subgroupShuffleXor(value, 1u);
  return pairs + subgroupShuffleXor(pairs, 2u);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = row_at(t.group.x);
  if row.position != row.span_position { return; }
  let head = t.group.y;
  let key_start = head / (args.a_width / (args.k_width / KEY_DIM)) * KEY_DIM;
  let lane = index_of(t) % 4u;
  let wanted = (t.group.z * THREADS + index_of(t)) / 4u;
  let column = min(wanted, VALUE_DIM - 1u);
  let stored = head * KEY_DIM * VALUE_DIM + column;

  var held: array<f32, EACH>;
  for (var i = 0u; i < EACH; i++) {  // unroll
    let e = 4u * i + lane;
    if row.position > 0u && e < KEY_DIM { held[i] = state_load(row.slot, stored + e * VALUE_DIM); }
  }
  for (var r = t.group.x; r < t.group.x + row.span_rows; r++) {
    var query: array<f32, EACH>;
    var key: array<f32, EACH>;
    // q · q, k · k and k · S.
    var dots = vec3f(0.0);
    for (var i = 0u; i < EACH; i++) {  // unroll
      let e = 4u * i + lane;
      query[i] = select(0.0, q[q_at(r) + key_start + e % KEY_DIM], e < KEY_DIM);
      key[i] = select(0.0, k[k_at(r) + key_start + e % KEY_DIM], e < KEY_DIM);
      dots = fma(vec3f(query[i], key[i], key[i]), vec3f(query[i], key[i], held[i]), dots);
    }
    dots = team_sum(dots);
    let key_factor = inverseSqrt(dots.y + 1e-6);
    let decay = exp(-exp(a_log[head]) * softplus(a[a_at(r) + head] + dt_bias[head]));
    let value = v[v_at(r) + head * VALUE_DIM + column];
    let delta = sigmoid(b[b_at(r) + head]) * (value - decay * key_factor * dots.z) * key_factor;
    var result = 0.0;
    for (var i = 0u; i < EACH; i++) {  // unroll
      held[i] = fma(key[i], delta, decay * held[i]);
      result = fma(query[i], held[i], result);
    }
    result = team_sum(vec3f(result)).x * inverseSqrt((dots.x + 1e-6) * f32(KEY_DIM));
    if lane == 0u && wanted == column { y[y_at(r) + head * VALUE_DIM + column] = result; }
  }
  for (var i = 0u; i < EACH; i++) {  // unroll
    let e = 4u * i + lane;
    if wanted == column && e < KEY_DIM { state_store(row.slot, stored + e * VALUE_DIM, held[i]); }
  }
}
