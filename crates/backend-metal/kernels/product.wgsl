// What every matrix product shares: which matrix meets which input, and what happens to each sum.
//
// Constants: those of matrix.wgsl; STACK, from the list below; GATE; RAGGED, when a row of the input ends short of
// the matrix's padded width.
#include "gate.wgsl"
#include "matrix.wgsl"

const ONE_MATRIX = 0u;
const PER_HEAD = 1u;
const PER_EXPERT = 2u;

// With a stack of matrices, a row has a slot for each of its heads or experts.
struct Item { row: u32, slot: u32 }

fn matrix_of(item: Item) -> u32 {
  if STACK == PER_EXPERT { return ids[ids_at(item.row) + item.slot]; }
  return item.slot;
}

fn bands() -> u32 { return ceil_div(args.features, BAND); }

// Four inputs, which are zero past the end.
fn input(item: Item, col: u32) -> vec4f {
  let start = x_at(item.row) + item.slot * args.x_step;
  if !RAGGED { return x_four(start + col); }
  let inside = col + vec4u(0u, 1u, 2u, 3u) < vec4u(args.cols);
  return select(vec4f(0.0), x_four(start + select(0u, col, inside.x)), inside);
}

fn biased(matrix: u32, feature: u32, sum: f32) -> f32 {
  if HAS_BIAS { return sum + bias[matrix * args.features + feature]; }
  return sum;
}

fn store(item: Item, col: u32, value: f32) {
  var result = value;
  if HAS_RESIDUAL { result = fma(args.factor, value, residual[residual_at(item.row) + col]); }
  y[y_at(item.row) + col] = result;
}

// Finishes rows `i` and `i + 8` of a band. In a gated weight those are a gate and what it multiplies.
fn finish(item: Item, matrix: u32, band: u32, i: u32, sums: vec2f) {
  let feature = band * BAND + i;
  if feature >= args.features { return; }
  let low = biased(matrix, feature, sums.x);
  if GATE != UNGATED {
    store(item, item.slot * args.features / 2u + band * 8u + i, gated(low, biased(matrix, feature + 8u, sums.y)));
    return;
  }
  let col = item.slot * args.features + feature;
  store(item, col, low);
  if feature + 8u < args.features { store(item, col + 8u, biased(matrix, feature + 8u, sums.y)); }
}
