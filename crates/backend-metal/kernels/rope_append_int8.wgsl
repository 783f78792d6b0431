// What rope_append.wgsl does, for an int8 cache. Quantizing needs the absmax of a whole head, so each KV head gets a
// workgroup. The grid is (rows, KV heads followed by groups of query columns).

const ENTRY_VECS = ENTRY_LEN / 4u - ABSMAX_WORDS;

// The entry, before it is quantized.
var<workgroup> entry_values: array<vec4f, ENTRY_VECS>;

fn entry_element(row_index: u32, row: Row, kv_head: u32, i: u32) -> f32 {
  if i < KEY_DIM { return rotated_key(row_index, row, kv_head * KEY_DIM + i); }
  if HAS_V && i - VALUE_START < VALUE_DIM { return v[v_at(row_index) + kv_head * VALUE_DIM + i - VALUE_START]; }
  return 0.0;
}

// Fills `entry_values`, and returns the key's absmax and the value's.
fn stage_entry(t: Thread, row_index: u32, row: Row, kv_head: u32) -> vec2f {
  var absmaxes = vec2f(MIN_ABSMAX);
  for (var i = thread_index(t); i < ENTRY_VECS; i += THREADS) {
    var values: vec4f;
    for (var c = 0u; c < 4u; c++) {  // unroll
      values[c] = entry_element(row_index, row, kv_head, 4u * i + c);
    }
    entry_values[i] = values;
    let in_value = select(vec4f(0.0), abs(values), is_value(i));
    let in_key = abs(values) - in_value;
    absmaxes = max(absmaxes, vec2f(max_component(in_key), max_component(in_value)));
  }
  return workgroup_max(t, absmaxes.xyxy).xy;
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = thread_index(t);
  let row_index = t.workgroup_id.x;
  let row = row_at(row_index);
  let kv_heads = args.k_width / KEY_DIM;
  if t.workgroup_id.y >= kv_heads {
    let col = (t.workgroup_id.y - kv_heads) * THREADS + index;
    if col < args.q_width { store_rotated_query(row_index, row, col); }
    return;
  }

  let kv_head = t.workgroup_id.y;
  let absmaxes = stage_entry(t, row_index, row, kv_head);
  let entry = entry_at(row, kv_head, row.position);
  let first_word = entry.start / 4u;
  for (var i = index; i < ENTRY_VECS; i += THREADS) {
    cache_store(entry.block, first_word + i, pack4x8snorm(entry_values[i] / absmax_of(i, absmaxes)));
  }
  if index < ABSMAX_WORDS {
    cache_store(entry.block, first_word + ENTRY_VECS + index, bitcast<u32>(absmaxes[index]));
  }
}
