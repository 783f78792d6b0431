// The dot product of one head of the queries `q`, which starts at `start`, with the key in an entry of the cache.

fn key_dot(start: u32, entry: Entry) -> f32 {
  var sum = 0.0;
  for (var i = 0u; 4u * i < KEY_DIM; i++) {
    let key = load_entry_vec4(entry, i);
    for (var j = 0u; j < 4u; j++) {  // unroll
      if 4u * i + j < KEY_DIM { sum = fma(q[start + 4u * i + j], key[j], sum); }
    }
  }
  return sum;
}
