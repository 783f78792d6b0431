// Places in a paged state. A block holds each head's tokens in turn, and a token its key and then its value, both
// padded with zeros to whole fours.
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
