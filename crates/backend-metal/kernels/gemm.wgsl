// A product of many rows in plain f32 arithmetic. The grid is tiles, and runs of bands. A thread sums four items
// against two quads that lie eight rows apart, so that it holds both halves of a gate.
#include "tiles.wgsl"

// Columns that are staged at once.
const DEPTH = 32u;
const QUADS = 4u * TILE_BANDS;
const_assert THREADS == QUADS / 2u * TILE / 4u;

var<workgroup> staged_weights: array<vec4f, DEPTH * QUADS>;
var<workgroup> staged_inputs: array<vec4f, TILE * DEPTH / 4u>;

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = index_of(t);
  let tile = t.group.x;
  let first_band = t.group.y * TILE_BANDS;
  let matrix = tile_matrix(tile);
  if matrix == NONE { return; }
  let band = index / 2u % TILE_BANDS;
  let quad = 4u * band + index % 2u;
  let first_item = index / (2u * TILE_BANDS) * 4u;

  var low: array<vec4f, 4>;
  var high: array<vec4f, 4>;
  for (var col = 0u; col < args.cols; col += DEPTH) {
    if index < QUADS * DEPTH / 8u {
      let values = decode(tile_quad(matrix, first_band, index % QUADS), col / 8u + index / QUADS);
      for (var c = 0u; c < 8u; c++) {  // unroll
        staged_weights[(index / QUADS * 8u + c) * QUADS + index % QUADS] = values[c];
      }
    }
    for (var job = index; job < TILE * DEPTH / 4u; job += THREADS) {
      let item = tile_item(tile, job / (DEPTH / 4u));
      if item.row < args.rows { staged_inputs[job] = input(item, col + job % (DEPTH / 4u) * 4u); }
    }
    workgroupBarrier();
    for (var four = 0u; four < DEPTH / 4u; four++) {
      var lows: mat4x4f;
      var highs: mat4x4f;
      for (var c = 0u; c < 4u; c++) {  // unroll
        lows[c] = staged_weights[(4u * four + c) * QUADS + quad];
        highs[c] = staged_weights[(4u * four + c) * QUADS + quad + 2u];
      }
      for (var i = 0u; i < 4u; i++) {  // unroll
        let x = staged_inputs[(first_item + i) * DEPTH / 4u + four];
        low[i] += lows * x;
        high[i] += highs * x;
      }
    }
    workgroupBarrier();
  }

  for (var i = 0u; i < 4u; i++) {  // unroll
    let item = tile_item(tile, first_item + i);
    for (var c = 0u; c < 4u && item.row < args.rows; c++) {
      finish(item, matrix, first_band + band, index % 2u * 4u + c, vec2f(low[i][c], high[i][c]));
    }
  }
}
