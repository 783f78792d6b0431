// A tiled matmul of many rows in plain f32 arithmetic. tiles.wgsl describes the grid.
//
// A thread multiplies four items by two row quads. The quads lie half a panel apart, so that the thread holds both
// the gate and the up rows of a gated weight. This shows which thread computes each part of a tile:
//
//                |          panel 0          |          panel 1          | ...
//          rows  | 0-3  | 4-7  | 8-11 | 12-15| 0-3  | 4-7  | 8-11 | 12-15|
//                +------+------+------+------+------+------+------+------+
//   items 0-3    |   0  |   1  |   0  |   1  |   2  |   3  |   2  |   3  |
//   items 4-7    |  16  |  17  |  16  |  17  |  18  |  19  |  18  |  19  |

// The columns that are staged in workgroup memory at once.
const STAGE_COLS = 32u;
const STAGE_VECS = STAGE_COLS / 4u;
const THREAD_ITEMS = 4u;
// The row quads in half a panel, which is also the number of threads across a panel.
const HALF_PANEL_QUADS = PANEL_QUADS / 2u;
const THREADS_ACROSS = HALF_PANEL_QUADS * TILE_PANELS;
const_assert THREADS == THREADS_ACROSS * TILE_ITEMS / THREAD_ITEMS;

// Indexed by [column][row quad].
var<workgroup> staged_weights: array<vec4f, STAGE_COLS * TILE_QUADS>;
// Indexed by [item][column / 4].
var<workgroup> staged_inputs: array<vec4f, TILE_ITEMS * STAGE_VECS>;

fn stage_weights(index: u32, matrix: u32, first_panel: u32, first_col: u32) {
  if index >= TILE_QUADS * STAGE_COLS / OCTET_COLS { return; }
  let quad = index % TILE_QUADS;
  let octet = index / TILE_QUADS;
  let values = dequantize_octet(tile_quad(matrix, first_panel, quad), first_col / OCTET_COLS + octet);
  for (var c = 0u; c < OCTET_COLS; c++) {  // unroll
    staged_weights[(octet * OCTET_COLS + c) * TILE_QUADS + quad] = values[c];
  }
}

fn stage_inputs(index: u32, tile: u32, first_col: u32) {
  for (var job = index; job < TILE_ITEMS * STAGE_VECS; job += THREADS) {
    let item = tile_item(tile, job / STAGE_VECS);
    if item.row < args.rows { staged_inputs[job] = load_input(item, first_col + job % STAGE_VECS * 4u); }
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = thread_index(t);
  let tile = t.workgroup_id.x;
  let first_panel = t.workgroup_id.y * TILE_PANELS;
  let matrix = tile_matrix(tile);
  if matrix == NONE { return; }
  let panel = index / HALF_PANEL_QUADS % TILE_PANELS;
  let quad_in_panel = index % HALF_PANEL_QUADS;
  let low_quad = PANEL_QUADS * panel + quad_in_panel;
  let high_quad = low_quad + HALF_PANEL_QUADS;
  let first_item = index / THREADS_ACROSS * THREAD_ITEMS;

  var low_sums: array<vec4f, THREAD_ITEMS>;
  var high_sums: array<vec4f, THREAD_ITEMS>;
  for (var first_col = 0u; first_col < args.cols; first_col += STAGE_COLS) {
    stage_weights(index, matrix, first_panel, first_col);
    stage_inputs(index, tile, first_col);
    workgroupBarrier();
    for (var k = 0u; k < STAGE_VECS; k++) {
      var low_weights: mat4x4f;
      var high_weights: mat4x4f;
      for (var c = 0u; c < 4u; c++) {  // unroll
        low_weights[c] = staged_weights[(4u * k + c) * TILE_QUADS + low_quad];
        high_weights[c] = staged_weights[(4u * k + c) * TILE_QUADS + high_quad];
      }
      for (var i = 0u; i < THREAD_ITEMS; i++) {  // unroll
        let input = staged_inputs[(first_item + i) * STAGE_VECS + k];
        low_sums[i] += low_weights * input;
        high_sums[i] += high_weights * input;
      }
    }
    workgroupBarrier();
  }

  for (var i = 0u; i < THREAD_ITEMS; i++) {  // unroll
    let item = tile_item(tile, first_item + i);
    for (var r = 0u; r < QUAD_ROWS && item.row < args.rows; r++) {
      epilogue(item, matrix, first_panel + panel, quad_in_panel * QUAD_ROWS + r, low_sums[i][r], high_sums[i][r]);
    }
  }
}
