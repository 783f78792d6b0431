// Rounds a matmul's inputs to f16, as the fragments that coop_gemm.wgsl loads. The grid is (items of a tile, tiles).
//
// Some models outgrow f16, so each item is first divided by a power of two that brings it into range. The power goes
// to `item_scales`, and the matmul's epilogue multiplies it back in.
//
// Each fragment is contiguous and row-major, and fragments follow each other along the columns. With a FRAGMENT_SIZE
// of 8, these are their offsets in `inputs_f16`:
//
//                 columns 0-7    columns 8-15   ...
//               +--------------+--------------+--
//   items 0-7   |      0       |      64      |
//               +--------------+--------------+--
//   items 8-15  | 8 * padded   | 8 * padded   |
//               | columns      | columns + 64 |
//               +--------------+--------------+--
//
// Constants from the host:
//   FRAGMENT_SIZE   the rows and the columns of a cooperative matrix

// An item's largest element lands between 2^14 and 2^15, just under the largest f16.
const TARGET_EXPONENT = 14u;

fn scale_of(t: Thread, item: Item) -> f32 {
  var magnitudes = vec4f(MIN_ABSMAX);
  for (var col = 4u * thread_index(t); col < args.cols; col += 4u * THREADS) {
    magnitudes = max(magnitudes, abs(load_input(item, col)));
  }
  let absmax = max_component(workgroup_max(t, magnitudes));
  return bitcast<f32>((bitcast<u32>(absmax) & F32_EXPONENT_MASK) - (TARGET_EXPONENT << F32_FRACTION_BITS));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let tile = t.workgroup_id.y;
  let item = tile_item(tile, t.workgroup_id.x);
  if item.row >= args.rows { return; }
  let scale = scale_of(t, item);

  let place = tile * TILE_ITEMS + t.workgroup_id.x;
  if thread_index(t) == 0u { item_scales[place] = scale; }
  let start = place / FRAGMENT_SIZE * FRAGMENT_SIZE * args.padded_cols + place % FRAGMENT_SIZE * FRAGMENT_SIZE;
  for (var col = 4u * thread_index(t); col < args.padded_cols; col += 4u * THREADS) {
    let at = start + col / FRAGMENT_SIZE * FRAGMENT_SIZE * FRAGMENT_SIZE + col % FRAGMENT_SIZE;
    inputs_f16[at / 4u] = vec4h(load_input(item, col) / scale);
  }
}
