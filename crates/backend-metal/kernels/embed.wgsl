// Looks up each token's row of the embedding table. A thread takes eight columns, and the grid is (rows, groups of
// columns, ids in a row).

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row_index = t.workgroup_id.x;
  let octet = t.workgroup_id.y * THREADS + thread_index(t);
  let first_col = OCTET_COLS * octet;
  if first_col >= args.table_width { return; }
  var token: u32;
  if HAS_IDS { token = ids[ids_at(row_index) + t.workgroup_id.z]; } else { token = token_of(row_index); }
  let values = dequantize_octet(RowQuad(token / PANEL_ROWS, token % PANEL_ROWS / QUAD_ROWS), octet);
  for (var c = 0u; c < OCTET_COLS; c++) {  // unroll
    if first_col + c < args.table_width {
      y[y_at(row_index) + t.workgroup_id.z * args.table_width + first_col + c] = values[c][token % QUAD_ROWS] * args.scale;
    }
  }
}
