// A product of many rows on cooperative matrices. The grid is tiles, and runs of bands.
//
// Weights are decoded to f16 in workgroup memory, and inputs come straight from narrow.wgsl's blocks. The result
// has PARTS squares, one for each subgroup. A workgroup with fewer subgroups than that goes round again.
//
// Constants: those of tiles.wgsl; SIDE, with the types Left, Right and Sums; ACROSS and IN_BAND, the matrices that
// span a part and a band; STEPS, those that span the staged columns.
#include "tiles.wgsl"

const PART = ACROSS * SIDE;
const FEATURES = TILE_BANDS * BAND;
const PARTS = FEATURES / PART * (TILE / PART);
const DEPTH = STEPS * SIDE;
// The padding spreads a matrix's rows over the memory banks.
const STRIDE = FEATURES + 8u;
const SQUARE = BAND * BAND;

var<workgroup> staged: array<f16, DEPTH * STRIDE>;
var<workgroup> results: array<f32, PARTS * SQUARE>;

fn stage(index: u32, matrix: u32, first_band: u32, col: u32) {
  const QUADS = FEATURES / 4u;
  for (var job = index; job < QUADS * DEPTH / 8u; job += THREADS) {
    let values = decode(tile_quad(matrix, first_band, job % QUADS), col / 8u + job / QUADS);
    for (var c = 0u; c < 8u; c++) {  // unroll
      for (var r = 0u; r < 4u; r++) {  // unroll
        staged[(job / QUADS * 8u + c) * STRIDE + job % QUADS * 4u + r] = f16(values[c][r]);
      }
    }
  }
}

// Finishes 16 items of one band, whose sums are at `start` in `results`.
fn finish_square(t: Thread, matrix: u32, band: u32, first_item: u32, start: u32) {
  for (var job = t.lane; job < SQUARE / 2u; job += t.width) {
    let item = tile_item(t.group.x, first_item + job / 8u);
    if item.row >= args.rows { continue; }
    let at = start + job / 8u * BAND + job % 8u;
    let scale = item_scales[t.group.x * TILE + first_item + job / 8u];
    finish(item, matrix, band, job % 8u, vec2f(results[at], results[at + 8u]) * scale);
  }
}

fn multiply(t: Thread, matrix: u32, part: u32) {
  let first_band = t.group.y * TILE_BANDS;
  let first_feature = part % (FEATURES / PART) * PART;
  let first_item = part / (FEATURES / PART) * PART;
  let inputs = (t.group.x * TILE + first_item) * args.padded_cols;

  // WGSL has no way to fill a cooperative matrix but a load.
  for (var i = index_of(t); i < SIDE * SIDE; i += THREADS) { results[i] = 0.0; }
  workgroupBarrier();
  var sums: array<Sums, ACROSS * ACROSS>;
  for (var m = 0u; m < ACROSS; m++) {  // unroll
    for (var n = 0u; n < ACROSS; n++) {  // unroll
      sums[m * ACROSS + n] = coopLoadT<Sums>(&results[0], SIDE);
    }
  }

  for (var col = 0u; col < args.cols; col += DEPTH) {
    stage(index_of(t), matrix, first_band, col);
    workgroupBarrier();
    for (var k = 0u; k < STEPS; k++) {  // unroll
      var right: array<Right, ACROSS>;
      for (var n = 0u; n < ACROSS; n++) {  // unroll
        right[n] = coopLoadT<Right>(&staged[k * SIDE * STRIDE + first_feature + n * SIDE], STRIDE);
      }
      for (var m = 0u; m < ACROSS; m++) {  // unroll
        let left = coopLoadT<Left>(&narrowed[inputs + (m * args.padded_cols + col + k * SIDE) * SIDE], SIDE);
        for (var n = 0u; n < ACROSS; n++) {  // unroll
          sums[m * ACROSS + n] = coopMultiplyAdd(left, right[n], sums[m * ACROSS + n]);
        }
      }
    }
    workgroupBarrier();
  }

  for (var square = 0u; square < 4u; square++) {  // unroll
    let corner = square / 2u * IN_BAND * ACROSS + square % 2u * IN_BAND;
    for (var m = 0u; m < IN_BAND; m++) {  // unroll
      for (var n = 0u; n < IN_BAND; n++) {  // unroll
        coopStoreT(sums[corner + m * ACROSS + n], &results[part * SQUARE + (m * BAND + n) * SIDE], BAND);
      }
    }
    workgroupBarrier();
    let band = first_band + first_feature / BAND + square % 2u;
    finish_square(t, matrix, band, first_item + square / 2u * BAND, part * SQUARE);
    workgroupBarrier();
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let matrix = tile_matrix(t.group.x);
  if matrix == NONE { return; }
  // Subgroups beyond PARTS repeat another's work, and write the same values.
  for (var first = 0u; first < PARTS; first += t.subgroups) { multiply(t, matrix, (first + t.subgroup) % PARTS); }
}
