// What the attention kernels share: scores, sinks, and how a row's keys are split among workgroups.
//
// Splitting follows Flash-Decoding (https://crfm.stanford.edu/2023/10/12/flashdecoding.html). Keys are cut into chunks
// at fixed positions, and the splits take the chunks of a row's window in rotation. With three splits:
//
//   position   0         64        128       192       256       320
//              |         | split 0 | split 1 | split 2 | split 0 |
//                            ^ the window's start           ^ the row's position
//
// So the order of a row's sums follows from its position alone, whatever else is in the step.
//
// Constants from the host:
//   CHUNK_KEYS, SPLITS, LOOKS_AHEAD
//
// The host also adds kv_load_float.wgsl or kv_load_int8.wgsl.

// A split's partial result in `partials`:  | weighted sum of values: VALUE_DIM | greatest score | total weight |
const PARTIAL_MAX = VALUE_DIM;
const PARTIAL_TOTAL = VALUE_DIM + 1u;
const PARTIAL_LEN = VALUE_DIM + 2u;

fn query_heads() -> u32 {
  return args.q_width / KEY_DIM;
}

// The query heads that share one KV head (https://arxiv.org/abs/2305.13245).
fn gqa_group_size() -> u32 {
  return query_heads() / args.kv_heads;
}

fn score_of(query_dot_key: f32) -> f32 {
  return softcap(query_dot_key * args.scale, args.cap);
}

// An attention sink is a learned score that joins the softmax but has no value.
fn sink_score(head: u32) -> f32 {
  if HAS_SINKS { return sinks[head]; }
  return NO_SCORE;
}

// The last position that a row sees. A row that sees past itself is never split.
fn last_key_of(row: Row) -> u32 {
  return select(row.position, row.last_key, LOOKS_AHEAD);
}

fn splits_used(position: u32) -> u32 {
  let chunks = position / CHUNK_KEYS - window_start(position) / CHUNK_KEYS + 1u;
  return min(SPLITS, chunks);
}

fn partial_at(short_row: u32, head: u32, split: u32) -> u32 {
  return ((short_row * query_heads() + head) * SPLITS + split) * PARTIAL_LEN;
}
