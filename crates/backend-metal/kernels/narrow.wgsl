// Rounds a product's inputs to f16, in the blocks that coop_gemm.wgsl loads. The grid is a tile's items, and tiles.
//
// Each item is scaled by a power of two that brings it into range, since some models outgrow f16.
//
// Constants: those of tiles.wgsl; SIDE, the size of a cooperative matrix.
#include "reduce.wgsl"
#include "tiles.wgsl"

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let item = tile_item(t.group.y, t.group.x);
  if item.row >= args.rows { return; }
  var sizes = vec4f(1e-30);
  for (var col = 4u * index_of(t); col < args.cols; col += 4u * THREADS) { sizes = max(sizes, abs(input(item, col))); }
  sizes = workgroup_max(t, sizes);
  let largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
  // The largest element lands between 2^14 and 2^15.
  let scale = bitcast<f32>((bitcast<u32>(largest) & 0x7f800000u) - (14u << 23u));

  let place = t.group.y * TILE + t.group.x;
  if index_of(t) == 0u { item_scales[place] = scale; }
  let start = place / SIDE * SIDE * args.padded_cols + place % SIDE * SIDE;
  for (var col = 4u * index_of(t); col < args.padded_cols; col += 4u * THREADS) {
    narrowed[(start + col / SIDE * SIDE * SIDE + col % SIDE) / 4u] = vec4h(input(item, col) / scale);
  }
}
