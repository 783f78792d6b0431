// Reads an int8 cache, which is bound as words. kv_load_float.wgsl defines the same function.

// Elements `4 * i` to `4 * i + 3` of an entry.
fn load_entry_vec4(entry: Entry, i: u32) -> vec4f {
  let absmax_start = (entry.start + ENTRY_LEN) / 4u - ABSMAX_WORDS;
  let absmaxes = vec2u(cache_load(entry.block, absmax_start), cache_load(entry.block, absmax_start + 1u));
  let codes = cache_load(entry.block, entry.start / 4u + i);
  return unpack4x8snorm(codes) * absmax_of(i, bitcast<vec2f>(absmaxes));
}
