// Pools the rows of each selected row's span. A thread takes one column, and the grid is (outputs, groups of columns).
//
// Constants from the host:
//   IS_MAX   whether it takes each column's greatest element, rather than a weighted sum

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let output = t.workgroup_id.x;
  let col = t.workgroup_id.y * THREADS + thread_index(t);
  if col >= args.y_width { return; }
  let first = span_start(selected_row(output));
  let end = first + row_at(first).span_rows;

  var pooled = select(0.0, NO_SCORE, IS_MAX);
  for (var row = first; row < end; row++) {
    let share = shares[shares_at(row)];
    if share == 0.0 { continue; }
    let element = x[x_at(row) + col];
    pooled = select(fma(share, element, pooled), max(pooled, element), IS_MAX);
  }
  y[y_at(output) + col] = pooled;
}
