// Turns queries and keys, and appends keys and values to the cache. A thread takes one element of the three.
//
// The plain `rope` op is this kernel with queries alone, and `kv_append` is this kernel with no pairs to turn.
//
// Constants: those of turn.wgsl; Cached, the cache's type, and CACHED_MAX.
#include "turn.wgsl"

// A value past the cache's range is held at its end rather than made infinite.
fn append(row: Row, head: u32, i: u32, value: f32) {
  let entry = entry_at(row, head, row.position);
  cache_store(entry.block, entry.start + i, Cached(select(value, sign(value) * CACHED_MAX, abs(value) > CACHED_MAX)));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let r = t.group.x;
  let row = row_at(r);
  let q_col = t.group.y * THREADS + index_of(t);
  let k_col = q_col - args.q_width;
  let v_col = k_col - args.k_width;
  if q_col < args.q_width {
    turn_query(r, row, q_col);
  } else if HAS_K && k_col < args.k_width {
    append(row, k_col / KEY_DIM, k_col % KEY_DIM, turned_key(r, row, k_col));
  } else if HAS_V && v_col < args.v_width {
    append(row, v_col / VALUE_DIM, VALUE_START + v_col % VALUE_DIM, v[v_at(r) + v_col]);
  }
}
