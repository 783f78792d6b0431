// Reads an int8 cache, which is bound as words.
#include "cache.wgsl"

// Elements `4 * four` onwards of an entry.
fn four_at(entry: Entry, four: u32) -> vec4f {
  let end = (entry.start + ENTRY) / 4u;
  let peaks = bitcast<vec2f>(vec2u(cache_load(entry.block, end - 2u), cache_load(entry.block, end - 1u)));
  return unpack4x8snorm(cache_load(entry.block, entry.start / 4u + four)) * peaks_of(four, peaks);
}
