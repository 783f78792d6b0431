// Changes each row of a result as its adapter does. The grid is (rows, groups of columns).
//
// Constants from the host:
//   REPLACES, NO_ADAPTER

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let col = t.workgroup_id.y * THREADS + thread_index(t);
  if col >= args.y_width { return; }

  let adapter = adapter_ids[adapter_ids_at(row)];
  var result = base[base_at(row) + col];
  if REPLACES {
    if adapter == args.replacing_adapter { result = other[other_at(row) + col]; }
  } else if adapter != NO_ADAPTER {
    result += other[other_at(row) + col];
  }
  y[y_at(row) + col] = result;
}
