// Hashes the n-grams that end at each token. A workgroup takes a whole span, so only that of a span's first row has
// work. The state is the latest HISTORY tokens, oldest first. A 64-bit number is a vec2u, low half first.
//
// Constants from the host:
//   MULTIPLIERS   one for each place in an n-gram, from its last token back
//   HEADS         each head's length, size and offset
//   HISTORY

// The product modulo 2^64. WGSL has no wider multiplication, so the low word's carry is made from 16-bit pieces.
fn multiply(token: u32, factor: vec2u) -> vec2u {
  let a = vec2u(token & 0xffffu, token >> 16u);
  let b = vec2u(factor.x & 0xffffu, factor.x >> 16u);
  let first_cross = a.y * b.x + ((a.x * b.x) >> 16u);
  let second_cross = a.x * b.y + (first_cross & 0xffffu);
  let carry = a.y * b.y + (first_cross >> 16u) + (second_cross >> 16u);
  return vec2u(token * factor.x, token * factor.y + carry);
}

// Long division, a bit at a time. `size` is below 2^31.
fn remainder(hash: vec2u, size: u32) -> u32 {
  var rest = hash.y % size;
  for (var bit = 0u; bit < WORD_BITS; bit++) { rest = (2u * rest + ((hash.x << bit) >> 31u)) % size; }
  return rest;
}

// Times count from the start of the span, whose first row is `row`.
fn token_at(row: Row, first_row: u32, time: i32) -> u32 {
  if time >= 0 { return token_of(first_row + u32(time)); }
  if i32(row.position) + time < 0 { return args.boundary; }
  return u32(state_load(row.slot, u32(i32(HISTORY) + time)));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let first_row = t.workgroup_id.x;
  let row = row_at(first_row);
  let span_rows = select(0u, row.span_rows, starts_span(row));
  var multipliers = MULTIPLIERS;
  var heads = HEADS;
  for (var item = thread_index(t); item < span_rows * args.ids_width; item += THREADS) {
    let time = item / args.ids_width;
    let head = heads[item % args.ids_width];
    var hash = multiply(token_of(first_row + time), multipliers[0]);
    var is_cut = false;
    for (var back = 1u; back < head.x; back++) {
      let token = select(token_at(row, first_row, i32(time) - i32(back)), args.boundary, is_cut);
      is_cut = token == args.boundary;
      hash ^= multiply(token, multipliers[back]);
    }
    ids[ids_at(first_row + time) + item % args.ids_width] = head.z + remainder(hash, head.y);
  }

  storageBarrier();
  if thread_index(t) > 0u || span_rows == 0u { return; }
  // The first slot is written last, and each of its places is filled from a later one. So none is overwritten before it
  // is read. An id is exact in f32.
  for (var end = span_rows; end > 0u; end--) {
    let slot = slot_of(first_row + end - 1u);
    for (var i = 0u; i < HISTORY; i++) {
      state_store(slot, i, f32(token_at(row, first_row, i32(end + i) - i32(HISTORY))));
    }
    if slot == row.slot { break; }
  }
}
