// The selective scan of Mamba-2 (https://arxiv.org/abs/2405.21060), one token after another. Each token updates a
// head's state S, a STATE_DIM x HEAD_DIM matrix, and reads its result from it:
//
//   S = decay * S + b * time_step * x
//   y = (c^T S + skip * x) * silu(z)
//
// The columns of S are independent, so four neighbouring lanes keep one in registers through a whole span, as in
// delta_rule.wgsl. The grid is (rows, heads, groups of columns), and only the first row of each span has work.
//
// Constants from the host:
//   HEAD_DIM, STATE_DIM
//   LANE_ELEMENTS   the elements of a column that one lane holds

const COLUMN_LANES = 4u;

alias LaneElements = array<f32, LANE_ELEMENTS>;

// Updates a column of the state with one token, and returns that column of the token's result.
fn advance(row_index: u32, head: u32, column: u32, lane: u32, column_state: ptr<function, LaneElements>) -> f32 {
  let heads_per_group = args.dt_width / (args.b_width / STATE_DIM);
  let group_start = head / heads_per_group * STATE_DIM;
  let time_step = clamp(softplus(dt[dt_at(row_index) + head] + dt_bias[head]), args.min_step, args.max_step);
  let decay = exp(-exp(a_log[head]) * time_step);
  let input = x[x_at(row_index) + head * HEAD_DIM + column];

  var sum = 0.0;
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    let element = COLUMN_LANES * i + lane;
    if element < STATE_DIM {
      column_state[i] = fma(b[b_at(row_index) + group_start + element], time_step * input, decay * column_state[i]);
      sum = fma(c[c_at(row_index) + group_start + element], column_state[i], sum);
    }
  }
  sum += subgroupShuffleXor(sum, 1u);
  sum += subgroupShuffleXor(sum, 2u);
  let gate = z[z_at(row_index) + head * HEAD_DIM + column];
  return fma(skip[head], input, sum) * gate * sigmoid(gate);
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
  let column = min(own_column, HEAD_DIM - 1u);
  let stores = own_column == column;
  let column_start = head * STATE_DIM * HEAD_DIM + column;

  // A sequence starts from zeros, whatever its slot holds.
  var column_state: LaneElements;
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    let element = COLUMN_LANES * i + lane;
    if row.position > 0u && element < STATE_DIM {
      column_state[i] = state_load(row.slot, column_start + element * HEAD_DIM);
    }
  }
  for (var row_index = first_row; row_index < first_row + row.span_rows; row_index++) {
    let result = advance(row_index, head, column, lane, &column_state);
    if lane == 0u && stores { y[y_at(row_index) + head * HEAD_DIM + column] = result; }
  }
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    let element = COLUMN_LANES * i + lane;
    if stores && element < STATE_DIM { state_store(row.slot, column_start + element * HEAD_DIM, column_state[i]); }
  }
}
