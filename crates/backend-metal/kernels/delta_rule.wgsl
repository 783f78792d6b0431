// The gated delta rule (https://arxiv.org/abs/2412.06464), one token after another. With q and k normalized, each
// token updates a head's state S, a KEY_DIM x VALUE_DIM matrix, and reads its result from it:
//
//   S = decay * S + k * beta * (v - decay * k^T S)
//   y = q^T S / sqrt(KEY_DIM)
//
// span_recurrence.wgsl shares the state among threads, and takes it through a span.
//
// Constants from the host:
//   KEY_DIM, VALUE_DIM

const STATE_ROWS = KEY_DIM;
const STATE_COLUMNS = VALUE_DIM;
const L2_NORM_EPS = 1e-6;

// Adds up each component over the four lanes of a column.
fn column_sum(value: vec3f) -> vec3f {
  let pairs = value + subgroupShuffleXor(value, 1u);
  return pairs + subgroupShuffleXor(pairs, 2u);
}

// Updates a column of the state with one token, and returns that column of the token's result.
fn advance(row_index: u32, head: u32, column: u32, lane: u32, column_state: ptr<function, LaneElements>) -> f32 {
  let value_heads_per_key = args.a_width / (args.k_width / KEY_DIM);
  let key_start = head / value_heads_per_key * KEY_DIM;
  var query: LaneElements;
  var key: LaneElements;
  // Three dot products share a vector, so that they share the shuffles.
  var dots = vec3f(0.0);
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    let element = COLUMN_LANES * i + lane;
    query[i] = select(0.0, q[q_at(row_index) + key_start + element % KEY_DIM], element < KEY_DIM);
    key[i] = select(0.0, k[k_at(row_index) + key_start + element % KEY_DIM], element < KEY_DIM);
    dots = fma(vec3f(query[i], key[i], key[i]), vec3f(query[i], key[i], column_state[i]), dots);
  }
  dots = column_sum(dots);
  let query_dot_query = dots.x;
  let key_dot_key = dots.y;
  let key_dot_state = dots.z;

  let inverse_key_norm = inverseSqrt(key_dot_key + L2_NORM_EPS);
  let decay = exp(-exp(a_log[head]) * softplus(a[a_at(row_index) + head] + dt_bias[head]));
  let value = v[v_at(row_index) + head * VALUE_DIM + column];
  let beta = sigmoid(b[b_at(row_index) + head]);
  let delta = beta * (value - decay * inverse_key_norm * key_dot_state) * inverse_key_norm;
  var result = 0.0;
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    column_state[i] = fma(key[i], delta, decay * column_state[i]);
    result = fma(query[i], column_state[i], result);
  }
  return column_sum(vec3f(result)).x * inverseSqrt((query_dot_query + L2_NORM_EPS) * f32(KEY_DIM));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  // Longer spans are left to chunked_delta_rule.wgsl.
  if row_at(t.workgroup_id.x).span_rows <= args.longest_span { run_span(t); }
}
