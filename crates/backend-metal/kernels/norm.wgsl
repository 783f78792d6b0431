// RMS norm, alone or after a sum. The grid is rows, and runs of `args.len` elements, which stay in registers.
//
// Both forms share this text, so fusing changes no byte.
//
// Constants: EACH, the elements that a thread holds.
#include "reduce.wgsl"

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.group.x;
  let first = t.group.y * args.len;
  var values: array<f32, EACH>;
  var gains: array<f32, EACH>;
  var squares = 0.0;
  for (var i = 0u; i < EACH; i++) {  // unroll
    let col = i * THREADS + index_of(t);
    let held = min(col, args.len - 1u);
    gains[i] = gain[held];
    values[i] = x[x_at(row) + first + held];
    if HAS_BRANCH { values[i] = fma(args.factor, branch[branch_at(row) + held], values[i]); }
    let counted = select(0.0, values[i], col < args.len);
    squares = fma(counted, counted, squares);
  }
  let factor = inverseSqrt(workgroup_sum(t, squares) / f32(args.len) + args.eps);
  for (var i = 0u; i < EACH; i++) {  // unroll
    let col = i * THREADS + index_of(t);
    if col < args.len {
      if HAS_BRANCH { sum[sum_at(row) + col] = values[i]; }
      y[y_at(row) + first + col] = times(values[i] * factor, gains[i]);
    }
  }
}
