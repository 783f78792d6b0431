// Places in a paged state. A block holds each head's tokens in turn, and a token its key and then its value, both
// padded with zeros to whole fours. In int8 two f32 follow: the magnitude that 127 stands for in the key, and in the value.
// Where the keys serve as values, the second holds for those elements.
//
// Constants: KEY_DIM and VALUE_DIM; ENTRY, the elements of one token and head; VALUE_START, which is zero where
// the keys serve as values.
#include "step.wgsl"

struct Entry { block: u32, start: u32 }

fn entry_at(row: Row, head: u32, position: u32) -> Entry {
  let block = batch[row.tables + args.pool * row.table_len + position / BLOCK_TOKENS];
  return Entry(block, (head * BLOCK_TOKENS + position % BLOCK_TOKENS) * ENTRY);
}

// The first position that a query sees.
fn window_start(position: u32) -> u32 { return position + 1u - min(args.window, position + 1u); }

// Whether each of elements `4 * four` onwards of an entry serves as a value.
fn are_values(four: u32) -> vec4<bool> { return 4u * four + vec4u(0u, 1u, 2u, 3u) - VALUE_START < vec4u(VALUE_DIM); }

// Which of an int8 entry's two magnitudes holds for each of them.
fn peaks_of(four: u32, peaks: vec2f) -> vec4f { return select(peaks.xxxx, peaks.yyyy, are_values(four)); }
