// The gated delta rule (https://arxiv.org/abs/2412.06464), one token after another. With q and k normalized, each
// token updates a head's state S, a KEY_DIM x VALUE_DIM matrix, and reads its result from it:
//
//   S = decay * S + k * beta * (v - decay * k^T S)
//   y = q^T S / sqrt(KEY_DIM)
//
// The columns of S are independent, so four neighbouring lanes keep one in registers through a whole span:
//
//               column 0   column 1  ...
//   element 0 | thread 0 | thread 4 |
//   element 1 | thread 1 | thread 5 |
//   element 2 | thread 2 | thread 6 |
//   element 3 | thread 3 | thread 7 |
//   element 4 | thread 0 | thread 4 |
//
// The grid is (rows, value heads, groups of columns), and only the first row of each span has work.
//
// Constants from the host:
//   KEY_DIM, VALUE_DIM
//   LANE_ELEMENTS   the elements of a column that one lane holds

const COLUMN_LANES = 4u;
const L2_NORM_EPS = 1e-6;

// A lane's share of a column of the state, or of a query or a key.
alias LaneElements = array<f32, LANE_ELEMENTS>;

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
  let first_row = t.workgroup_id.x;
  let row = row_at(first_row);
  if !starts_span(row) { return; }
  let head = t.workgroup_id.y;
  let lane = thread_index(t) % COLUMN_LANES;
  // Lanes past the last column repeat it, so that they take part in the shuffles, and they store nothing.
  let own_column = (t.workgroup_id.z * THREADS + thread_index(t)) / COLUMN_LANES;
  let column = min(own_column, VALUE_DIM - 1u);
  let stores = own_column == column;
  let column_start = head * KEY_DIM * VALUE_DIM + column;

  // A sequence starts from zeros, whatever its slot holds.
  var column_state: LaneElements;
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    let element = COLUMN_LANES * i + lane;
    if row.position > 0u && element < KEY_DIM {
      column_state[i] = state_load(row.slot, column_start + element * VALUE_DIM);
    }
  }
  for (var row_index = first_row; row_index < first_row + row.span_rows; row_index++) {
    let result = advance(row_index, head, column, lane, &column_state);
    if lane == 0u && stores { y[y_at(row_index) + head * VALUE_DIM + column] = result; }
  }
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    let element = COLUMN_LANES * i + lane;
    if stores && element < KEY_DIM { state_store(row.slot, column_start + element * VALUE_DIM, column_state[i]); }
  }
}
