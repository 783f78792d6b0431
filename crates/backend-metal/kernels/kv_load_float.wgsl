// Reads an f16 or f32 cache, which is bound as vec4s. kv_load_int8.wgsl defines the same function.

// Elements `4 * i` to `4 * i + 3` of an entry.
fn load_entry_vec4(entry: Entry, i: u32) -> vec4f {
  return vec4f(cache_load(entry.block, entry.start / 4u + i));
}
