// A depthwise causal convolution over time, as in Mamba (https://arxiv.org/abs/2312.00752).
//
// A thread takes one channel through a whole span. The grid is (rows, groups of channels), and only the first row of
// each span has work. The state is the latest inputs, oldest first, indexed by [token][channel].
//
// Constants from the host:
//   TAPS
//   HISTORY   the inputs that the state holds, which is one fewer
//   SILU      whether the result goes through SiLU

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let first_row = t.workgroup_id.x;
  let row = row_at(first_row);
  let channel = t.workgroup_id.y * THREADS + thread_index(t);
  if !starts_span(row) || channel >= args.x_width { return; }

  // A sequence starts from zeros, whatever its slot holds.
  var history: array<f32, HISTORY>;
  for (var i = 0u; i < HISTORY; i++) {  // unroll
    if row.position > 0u { history[i] = state_load(row.slot, i * args.x_width + channel); }
  }
  for (var row_index = first_row; row_index < first_row + row.span_rows; row_index++) {
    let input = x[x_at(row_index) + channel];
    var sum = 0.0;
    if HAS_BIAS { sum = bias[channel]; }
    for (var i = 0u; i < HISTORY; i++) {  // unroll
      sum = fma(taps[channel * TAPS + i], history[i], sum);
      // The history moves up by one place, and the input enters at its end.
      history[i] = select(input, history[(i + 1u) % HISTORY], i + 1u < HISTORY);
    }
    sum = fma(taps[channel * TAPS + HISTORY], input, sum);
    y[y_at(row_index) + channel] = select(sum, sum * sigmoid(sum), SILU);
    if stores_state(row_index) {
      for (var i = 0u; i < HISTORY; i++) {  // unroll
        state_store(slot_of(row_index), i * args.x_width + channel, history[i]);
      }
    }
  }
}
