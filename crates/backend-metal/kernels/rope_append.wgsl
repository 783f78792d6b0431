// Applies RoPE to queries and keys, and appends keys and values to a cache of floats. The grid is (rows, groups of
// columns), and a thread takes one column of the three inputs, as if they stood side by side:
//
//   | q: rotated into y | k: rotated into the cache | v: copied into the cache |
//
// The `rope` op is this kernel with queries alone, and `kv_append` is this kernel with no pairs to rotate. So the
// fused op is bit-identical to those two.
//
// Constants from the host:
//   CACHE_MAX   the largest value of the type CacheElement

// A value beyond the cache's range saturates, rather than becoming infinite.
fn append(row: Row, kv_head: u32, i: u32, value: f32) {
  let entry = entry_at(row, kv_head, row.position);
  let saturated = select(value, sign(value) * CACHE_MAX, abs(value) > CACHE_MAX);
  cache_store(entry.block, entry.start + i, CacheElement(saturated));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row_index = t.workgroup_id.x;
  let row = row_at(row_index);
  let q_col = t.workgroup_id.y * THREADS + thread_index(t);
  let k_col = q_col - args.q_width;
  let v_col = k_col - args.k_width;
  if q_col < args.q_width {
    store_rotated_query(row_index, row, q_col);
  } else if HAS_K && k_col < args.k_width {
    append(row, k_col / KEY_DIM, k_col % KEY_DIM, rotated_key(row_index, row, k_col));
  } else if HAS_V && v_col < args.v_width {
    append(row, v_col / VALUE_DIM, VALUE_START + v_col % VALUE_DIM, v[v_at(row_index) + v_col]);
  }
}
