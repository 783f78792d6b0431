// RMSNorm (https://arxiv.org/abs/1910.07467), alone or after a residual add. Both forms are this one text, so the fused
// op is bit-identical to an add followed by a norm.
//
// A workgroup normalizes `args.len` elements, which stay in registers: a whole row, or one head of it. The grid is
// (rows, heads).
//
// Constants from the host:
//   THREAD_ELEMENTS   the elements that each thread holds
//   GROUPED           whether each head has its own part of the gain

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let head_start = t.workgroup_id.y * args.len;
  var values: array<f32, THREAD_ELEMENTS>;
  var gains: array<f32, THREAD_ELEMENTS>;
  var squares = 0.0;
  for (var i = 0u; i < THREAD_ELEMENTS; i++) {  // unroll
    let col = i * THREADS + thread_index(t);
    // A thread past the end rereads the last element and does not count it, so the loads need no branch.
    let read_col = min(col, args.len - 1u);
    gains[i] = gain[select(0u, head_start, GROUPED) + read_col];
    values[i] = x[x_at(row) + head_start + read_col];
    if HAS_BRANCH { values[i] = fma(args.branch_factor, branch[branch_at(row) + read_col], values[i]); }
    let counted = select(0.0, values[i], col < args.len);
    squares = fma(counted, counted, squares);
  }

  let inverse_rms = inverseSqrt(workgroup_sum(t, squares) / f32(args.len) + args.eps);
  for (var i = 0u; i < THREAD_ELEMENTS; i++) {  // unroll
    let col = i * THREADS + thread_index(t);
    if col < args.len {
      if HAS_BRANCH { residual[residual_at(row) + col] = values[i]; }
      y[y_at(row) + head_start + col] = strict_mul(values[i] * inverse_rms, gains[i]);
    }
  }
}
