// Reorders an input for a matrix whose columns were reordered. The grid is (rows, groups of columns).
//
// `orders` lists, for each matrix of a stack, the `args.len` elements of the input that its columns take.

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let col = t.workgroup_id.y * THREADS + thread_index(t);
  if col >= args.y_width { return; }

  let slot = col / args.len;
  var matrix = 0u;
  if HAS_EXPERT_IDS { matrix = expert_ids[expert_ids_at(row) + slot]; }
  // The slots may all share one input.
  let first = slot * args.len % args.x_width;
  y[y_at(row) + col] = x[x_at(row) + first + u32(orders[matrix * args.len + col % args.len])];
}
