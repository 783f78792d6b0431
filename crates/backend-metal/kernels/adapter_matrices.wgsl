// Lists each row's matrices in a stack that has `args.each` for each adapter. The grid is (rows, groups of slots).

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let slot = t.workgroup_id.y * THREADS + thread_index(t);
  if slot >= args.ids_width { return; }

  var matrix = slot;
  if HAS_EXPERT_IDS { matrix = expert_ids[expert_ids_at(row) + slot]; }
  ids[ids_at(row) + slot] = adapter_ids[adapter_ids_at(row)] * args.each + matrix;
}
