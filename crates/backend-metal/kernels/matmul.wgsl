// What every matmul kernel shares: which matrix each input is multiplied by, and the epilogue.
//
// A matrix has `args.features` rows, one for each output feature, and `args.cols` columns.
//
// Constants from the host:
//   STACK        one of those below
//   PADDED_COLS  whether the packed matrix has more columns than the input

const ONE_MATRIX = 0u;
const PER_HEAD = 1u;
const PER_EXPERT = 2u;

// In a gated weight, the first half of each panel is gate rows, and the second half is the matching up rows.
const HALF_PANEL = PANEL_ROWS / 2u;

// One vector to multiply. With a stack of matrices, a row of the step has a slot for each head or chosen expert.
struct Item { row: u32, slot: u32 }

fn matrix_of(item: Item) -> u32 {
  if STACK == PER_EXPERT { return expert_ids[expert_ids_at(item.row) + item.slot]; }
  return item.slot;
}

fn panels_per_matrix() -> u32 {
  return ceil_div(args.features, PANEL_ROWS);
}

// Four elements of an item's input, which are zero past its last column.
fn load_input(item: Item, col: u32) -> vec4f {
  let start = x_at(item.row) + item.slot * args.x_slot_stride;
  if !PADDED_COLS { return x_vec4(start + col); }
  let in_bounds = indices_from(col) < vec4u(args.cols);
  return select(vec4f(0.0), x_vec4(start + select(0u, col, in_bounds.x)), in_bounds);
}

fn add_bias(matrix: u32, feature: u32, sum: f32) -> f32 {
  if HAS_BIAS { return sum + bias[matrix * args.features + feature]; }
  return sum;
}

fn store_with_residual(item: Item, col: u32, value: f32) {
  var result = value;
  if HAS_RESIDUAL { result = fma(args.residual_factor, value, residual[residual_at(item.row) + col]); }
  y[y_at(item.row) + col] = result;
}

// Applies the bias, the activation and the residual to the sums of rows `i` and `i + HALF_PANEL` of a panel, and
// stores the results.
fn epilogue(item: Item, matrix: u32, panel: u32, i: u32, low_sum: f32, high_sum: f32) {
  let low_feature = panel * PANEL_ROWS + i;
  let high_feature = low_feature + HALF_PANEL;
  if low_feature >= args.features { return; }
  let low = add_bias(matrix, low_feature, low_sum);
  let slot_start = item.slot * args.features;
  if ACTIVATION != UNGATED {
    let up = add_bias(matrix, high_feature, high_sum);
    store_with_residual(item, slot_start / 2u + panel * HALF_PANEL + i, gated_activation(low, up));
    return;
  }
  store_with_residual(item, slot_start + low_feature, low);
  if high_feature < args.features {
    store_with_residual(item, slot_start + high_feature, add_bias(matrix, high_feature, high_sum));
  }
}
