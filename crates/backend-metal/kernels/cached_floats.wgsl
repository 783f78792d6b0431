// Reads a cache of floats.
#include "cache.wgsl"

// Elements `4 * four` onwards of an entry.
fn four_at(entry: Entry, four: u32) -> vec4f { return vec4f(cache_load(entry.block, entry.start / 4u + four)); }
