// Looks up each token's row of the embedding table. A thread takes eight columns, and the grid is (rows, groups of
// columns).

fn token_of(row_index: u32) -> u32 {
  var token = row_at(row_index).token;
  if token >= CHOSEN_FLAG { token = chosen_tokens[token - CHOSEN_FLAG]; }
  // If the previous step could choose no token, any row of the table will do.
  if token == NONE { token = 0u; }
  return token;
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row_index = t.workgroup_id.x;
  let octet = t.workgroup_id.y * THREADS + thread_index(t);
  let first_col = OCTET_COLS * octet;
  if first_col >= args.y_width { return; }
  let token = token_of(row_index);
  let values = dequantize_octet(RowQuad(token / PANEL_ROWS, token % PANEL_ROWS / QUAD_ROWS), octet);
  for (var c = 0u; c < OCTET_COLS; c++) {  // unroll
    if first_col + c < args.y_width {
      y[y_at(row_index) + first_col + c] = values[c][token % QUAD_ROWS] * args.scale;
    }
  }
}
