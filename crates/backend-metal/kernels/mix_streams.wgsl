// Makes each residual stream's new value from a block's result and all the streams. A thread takes one element, and
// the grid is (rows, groups of columns).

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let element = t.workgroup_id.y * THREADS + thread_index(t);
  if element >= args.y_width { return; }
  let width = args.result_width;
  let count = args.y_width / width;
  let col = element % width;
  let own_weights = weights_at(row) + element / width;

  var sum = weights[own_weights] * result[result_at(row) + col];
  for (var source = 0u; source < count; source++) {
    sum = fma(weights[own_weights + (1u + source) * count], streams[streams_at(row) + source * width + col], sum);
  }
  y[y_at(row) + element] = sum;
}
