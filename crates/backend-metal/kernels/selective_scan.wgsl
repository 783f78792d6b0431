// The selective scan of Mamba-2 (https://arxiv.org/abs/2405.21060), one token after another. Each token updates a
// head's state S, a STATE_DIM x HEAD_DIM matrix, and reads its result from it:
//
//   S = decay * S + b * time_step * x
//   y = (c^T S + skip * x) * silu(z)
//
// span_recurrence.wgsl shares the state among threads, and takes it through a span.
//
// Constants from the host:
//   HEAD_DIM, STATE_DIM

const STATE_ROWS = STATE_DIM;
const STATE_COLUMNS = HEAD_DIM;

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
  run_span(t);
}
