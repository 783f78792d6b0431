// A tiled matmul of many rows on cooperative matrices, which are Metal's simdgroup matrices and Vulkan's
// VK_KHR_cooperative_matrix. tiles.wgsl describes the grid.
//
// A tile's result is cut into square subtiles, one for each subgroup. A subgroup keeps its subtile in registers, as
// accumulator fragments. With a FRAGMENT_SIZE of 8:
//
//             128 features (n)                     a subtile: 32 x 32
//          +-----+-----+-----+-----+             +----+----++----+----+
//   64     |  0  |  1  |  2  |  3  |             |  0 |  1 ||  2 |  3 |
//   items  +-----+-----+-----+-----+             |  4 |  5 ||  6 |  7 |    The double lines cut it into four
//   (m)    |  4  |  5  |  6  |  7  |             +====+====++====+====+    quadrants of 16 items by one panel,
//          +-----+-----+-----+-----+             |  8 |  9 || 10 | 11 |    which go through the epilogue in turn.
//                                                | 12 | 13 || 14 | 15 |
//                                                +----+----++----+----+
//
// A fragments are loaded straight from the output of inputs_to_f16.wgsl. B fragments come from weights that the
// workgroup has dequantized to f16. `coopLoadT` and `coopStoreT` are the row-major load and store.
//
// Constants from the host:
//   FRAGMENT_SIZE       with the types FragmentA, FragmentB and Accumulator
//   SUBTILE_FRAGMENTS   the fragments along a side of a subtile
//   PANEL_FRAGMENTS     the fragments across a panel
//   STAGE_FRAGMENTS     the fragments along the columns that are staged at once

const SUBTILE_SIZE = SUBTILE_FRAGMENTS * FRAGMENT_SIZE;
const SUBTILES_ACROSS = TILE_FEATURES / SUBTILE_SIZE;
const SUBTILES = SUBTILES_ACROSS * (TILE_ITEMS / SUBTILE_SIZE);
const QUADRANTS = 4u;
const QUADRANT_SUMS = PANEL_ROWS * PANEL_ROWS;
const STAGE_COLS = STAGE_FRAGMENTS * FRAGMENT_SIZE;
// The padding spreads a fragment's rows over the memory banks.
const STAGE_PADDING = 8u;
const STAGE_STRIDE = TILE_FEATURES + STAGE_PADDING;

// Indexed by [column][feature].
var<workgroup> staged_weights: array<f16, STAGE_COLS * STAGE_STRIDE>;
// One quadrant of each subtile, indexed by [subtile][item][row of the panel].
var<workgroup> quadrant_sums: array<f32, SUBTILES * QUADRANT_SUMS>;

fn stage_weights(index: u32, matrix: u32, first_panel: u32, first_col: u32) {
  for (var job = index; job < TILE_QUADS * STAGE_COLS / OCTET_COLS; job += THREADS) {
    let quad = job % TILE_QUADS;
    let octet = job / TILE_QUADS;
    let values = dequantize_octet(tile_quad(matrix, first_panel, quad), first_col / OCTET_COLS + octet);
    for (var c = 0u; c < OCTET_COLS; c++) {  // unroll
      for (var r = 0u; r < QUAD_ROWS; r++) {  // unroll
        staged_weights[(octet * OCTET_COLS + c) * STAGE_STRIDE + quad * QUAD_ROWS + r] = f16(values[c][r]);
      }
    }
  }
}

// A subgroup runs the epilogue for 16 items of one panel, whose sums are at `start` in `quadrant_sums`.
fn quadrant_epilogue(t: Thread, matrix: u32, panel: u32, first_item: u32, start: u32) {
  let tile = t.workgroup_id.x;
  for (var job = t.lane; job < QUADRANT_SUMS / 2u; job += t.subgroup_size) {
    let i = job / HALF_PANEL;
    let row = job % HALF_PANEL;
    let item = tile_item(tile, first_item + i);
    if item.row >= args.rows { continue; }
    let at = start + i * PANEL_ROWS + row;
    let scale = item_scales[tile * TILE_ITEMS + first_item + i];
    epilogue(item, matrix, panel, row, quadrant_sums[at] * scale, quadrant_sums[at + HALF_PANEL] * scale);
  }
}

fn multiply_subtile(t: Thread, matrix: u32, subtile: u32) {
  let first_panel = t.workgroup_id.y * TILE_PANELS;
  let first_feature = subtile % SUBTILES_ACROSS * SUBTILE_SIZE;
  let first_item = subtile / SUBTILES_ACROSS * SUBTILE_SIZE;
  let inputs_start = (t.workgroup_id.x * TILE_ITEMS + first_item) * args.padded_cols;

  // A load is the only way to fill a cooperative matrix in WGSL, so the zeros come from memory.
  for (var i = thread_index(t); i < FRAGMENT_SIZE * FRAGMENT_SIZE; i += THREADS) { quadrant_sums[i] = 0.0; }
  workgroupBarrier();
  var sums: array<Accumulator, SUBTILE_FRAGMENTS * SUBTILE_FRAGMENTS>;
  for (var m = 0u; m < SUBTILE_FRAGMENTS; m++) {  // unroll
    for (var n = 0u; n < SUBTILE_FRAGMENTS; n++) {  // unroll
      sums[m * SUBTILE_FRAGMENTS + n] = coopLoadT<Accumulator>(&quadrant_sums[0], FRAGMENT_SIZE);
    }
  }

  for (var first_col = 0u; first_col < args.cols; first_col += STAGE_COLS) {
    stage_weights(thread_index(t), matrix, first_panel, first_col);
    workgroupBarrier();
    for (var k = 0u; k < STAGE_FRAGMENTS; k++) {  // unroll
      var b: array<FragmentB, SUBTILE_FRAGMENTS>;
      for (var n = 0u; n < SUBTILE_FRAGMENTS; n++) {  // unroll
        let b_start = k * FRAGMENT_SIZE * STAGE_STRIDE + first_feature + n * FRAGMENT_SIZE;
        b[n] = coopLoadT<FragmentB>(&staged_weights[b_start], STAGE_STRIDE);
      }
      for (var m = 0u; m < SUBTILE_FRAGMENTS; m++) {  // unroll
        let a_start = inputs_start + (m * args.padded_cols + first_col + k * FRAGMENT_SIZE) * FRAGMENT_SIZE;
        let a = coopLoadT<FragmentA>(&inputs_f16[a_start], FRAGMENT_SIZE);
        for (var n = 0u; n < SUBTILE_FRAGMENTS; n++) {  // unroll
          sums[m * SUBTILE_FRAGMENTS + n] = coopMultiplyAdd(a, b[n], sums[m * SUBTILE_FRAGMENTS + n]);
        }
      }
    }
    workgroupBarrier();
  }

  // Which lane holds which element of a fragment is not specified, so the sums reach the epilogue through memory.
  let start = subtile * QUADRANT_SUMS;
  for (var quadrant = 0u; quadrant < QUADRANTS; quadrant++) {  // unroll
    let down = quadrant / 2u;
    let across = quadrant % 2u;
    let corner = down * PANEL_FRAGMENTS * SUBTILE_FRAGMENTS + across * PANEL_FRAGMENTS;
    for (var m = 0u; m < PANEL_FRAGMENTS; m++) {  // unroll
      for (var n = 0u; n < PANEL_FRAGMENTS; n++) {  // unroll
        let at = start + (m * PANEL_ROWS + n) * FRAGMENT_SIZE;
        coopStoreT(sums[corner + m * SUBTILE_FRAGMENTS + n], &quadrant_sums[at], PANEL_ROWS);
      }
    }
    workgroupBarrier();
    let panel = first_panel + first_feature / PANEL_ROWS + across;
    quadrant_epilogue(t, matrix, panel, first_item + down * PANEL_ROWS, start);
    workgroupBarrier();
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let matrix = tile_matrix(t.workgroup_id.x);
  if matrix == NONE { return; }
  // The driver chooses the subgroup size. With fewer subgroups than subtiles, each takes several. With more, the
  // extra ones repeat another's work and write the same values.
  for (var first = 0u; first < SUBTILES; first += t.num_subgroups) {
    multiply_subtile(t, matrix, (first + t.subgroup_id) % SUBTILES);
  }
}
