// Layer normalization (https://arxiv.org/abs/1607.06450). A workgroup takes one row.

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let width = args.x_width;
  var sum = 0.0;
  for (var col = thread_index(t); col < width; col += THREADS) { sum += x[x_at(row) + col]; }
  let mean = workgroup_sum(t, sum) / f32(width);

  var squares = 0.0;
  for (var col = thread_index(t); col < width; col += THREADS) {
    let centred = x[x_at(row) + col] - mean;
    squares = fma(centred, centred, squares);
  }
  let factor = inverseSqrt(workgroup_sum(t, squares) / f32(width) + args.eps);
  for (var col = thread_index(t); col < width; col += THREADS) {
    let normed = fma((x[x_at(row) + col] - mean) * factor, gain[col], bias[col]);
    y[y_at(row) + col] = normed;
    if HAS_EXACT_Y { exact_y[exact_y_at(row) + col] = normed; }
  }
}
