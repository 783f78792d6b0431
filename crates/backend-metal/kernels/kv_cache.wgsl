// Addresses in the paged KV cache (https://arxiv.org/abs/2309.06180), whose sizes src/kv_cache.rs works out.
//
// A block holds BLOCK_TOKENS tokens, head by head. One token of one head is an entry:
//
//   block   | head 0: token 0, token 1, ... token 31 | head 1: token 0, ... |
//
//           0                VALUE_START                                       ENTRY_LEN
//   entry   | key | padding  | value | padding | int8 only: two f32 absmaxes   |
//
// The padding is zeros, up to a multiple of four elements. An absmax is the magnitude that the code 127 stands for:
// the first is the key's and the second the value's. Where the start of each key also serves as the value, as in
// latent attention, VALUE_START is zero and the second absmax applies to those elements.
//
// Constants from the host:
//   BLOCK_TOKENS, KEY_DIM, VALUE_DIM, VALUE_START, ENTRY_LEN

// An int8 cache is bound as words, each of which holds four elements or one absmax.
const ABSMAX_WORDS = 2u;

// `start` counts elements from the start of the block.
struct Entry { block: u32, start: u32 }

fn entry_at(row: Row, kv_head: u32, position: u32) -> Entry {
  let block_table = row.tables + args.pool * row.table_len;
  let block = step_table[block_table + position / BLOCK_TOKENS];
  return Entry(block, (kv_head * BLOCK_TOKENS + position % BLOCK_TOKENS) * ENTRY_LEN);
}

// The first position in a query's sliding window.
fn window_start(position: u32) -> u32 {
  return position + 1u - min(args.window, position + 1u);
}

// Whether each element in an entry's `i`th vec4 is part of the value. Before VALUE_START the subtraction wraps.
fn is_value(i: u32) -> vec4<bool> {
  return indices_from(4u * i) - VALUE_START < vec4u(VALUE_DIM);
}

// For each element in an int8 entry's `i`th vec4, whichever of the key's and the value's absmax applies.
fn absmax_of(i: u32, key_and_value: vec2f) -> vec4f {
  return select(key_and_value.xxxx, key_and_value.yyyy, is_value(i));
}
