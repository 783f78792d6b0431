// A causal convolution over time. The grid is rows, and runs of channels. A thread takes one channel through a
// span, so only the workgroups of a span's first row have work.
//
// Constants: TAPS; PAST, which is one fewer.
#include "step.wgsl"

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = row_at(t.group.x);
  let channel = t.group.y * THREADS + index_of(t);
  if row.position != row.span_position || channel >= args.x_width { return; }

  var past: array<f32, PAST>;
  for (var i = 0u; i < PAST; i++) {  // unroll
    if row.position > 0u { past[i] = state_load(row.slot, i * args.x_width + channel); }
  }
  for (var r = t.group.x; r < t.group.x + row.span_rows; r++) {
    let now = x[x_at(r) + channel];
    var sum = 0.0;
    for (var i = 0u; i < PAST; i++) {  // unroll
      sum = fma(taps[channel * TAPS + i], past[i], sum);
      past[i] = select(now, past[(i + 1u) % PAST], i + 1u < PAST);
    }
    sum = fma(taps[channel * TAPS + PAST], now, sum);
    y[y_at(r) + channel] = sum * sigmoid(sum);
  }
  for (var i = 0u; i < PAST; i++) {  // unroll
    state_store(row.slot, i * args.x_width + channel, past[i]);
  }
}
