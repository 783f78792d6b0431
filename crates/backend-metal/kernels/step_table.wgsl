// Reads the step table: the host's description of one step, as `celer-gpu-runtime` encodes it.
//
//   0            args.draws    args.selected  args.short_rows         args.runs
//   +------------+-------------+--------------+-------------+---------+--------------+----------------------+
//   | a Row for  | a draw for  | the row of   | the rows of | unused  | a QueryRun   | block tables, masks  |
//   | each token | each output | each output  | short spans | here    | for each run | and adjustments      |
//   +------------+-------------+--------------+-------------+---------+--------------+----------------------+
//
// Constants from the host:
//   ROW_WORDS, RUN_WORDS, ...    the lengths of those records
//   ROW_TOKEN, RUN_COUNT, ...    the word at which each of their fields starts
//   CHOSEN_FLAG                  set in `Row.token` when the other bits are a place in the list of chosen tokens
//   NO_FEATURES                  the `Row.feature_row` of a token of text
//   GRID_COLUMN_BITS             the bits of `Row.grid` that hold the column

// One token of the step. A span is the rows that belong to one sequence.
struct Row {
  token: u32,
  position: u32,
  // The position of the span's first row.
  span_position: u32,
  span_rows: u32,
  // Where the span's block tables start in the step table. It has one of `table_len` blocks for each pool.
  tables: u32,
  table_len: u32,
  // The slot that takes the recurrent state after this row. A span starts from that of its first row.
  slot: u32,
  // One if the span uses RoPE's long-context frequencies, and otherwise zero.
  is_long: u32,
  rope_position: u32,
  // Its row in a picture, above its column.
  grid: u32,
  // The last position that it sees, in an attention that looks ahead.
  last_key: u32,
  feature_row: u32,
}

fn row_at(row_index: u32) -> Row {
  let at = ROW_WORDS * row_index;
  return Row(
    step_table[at + ROW_TOKEN],
    step_table[at + ROW_POSITION],
    step_table[at + ROW_SPAN_POSITION],
    step_table[at + ROW_SPAN_ROWS],
    step_table[at + ROW_TABLES],
    step_table[at + ROW_TABLE_LEN],
    step_table[at + ROW_SLOT],
    step_table[at + ROW_IS_LONG],
    step_table[at + ROW_ROPE_POSITION],
    step_table[at + ROW_GRID],
    step_table[at + ROW_LAST_KEY],
    step_table[at + ROW_FEATURE_ROW],
  );
}

fn starts_span(row: Row) -> bool {
  return row.position == row.span_position;
}

// The index in the step of the first row of this row's span.
fn span_start(row_index: u32) -> u32 {
  let row = row_at(row_index);
  return row_index - (row.position - row.span_position);
}

// Whether recurrent state is stored after a row. That is so if it is the last of its span, or if a draft token follows.
fn stores_state(row_index: u32) -> bool {
  let row = row_at(row_index);
  return row.position + 1u == row.span_position + row.span_rows || slot_of(row_index + 1u) != row.slot;
}

fn slot_of(row_index: u32) -> u32 {
  return step_table[ROW_WORDS * row_index + ROW_SLOT];
}

// The row whose logits or token an output wants.
fn selected_row(output: u32) -> u32 {
  return step_table[args.selected + output];
}

// The index in the step of the `i`th row that belongs to a short span.
fn short_span_row(i: u32) -> u32 {
  return step_table[args.short_rows + i];
}

// Consecutive rows of one long span.
struct QueryRun { first_row: u32, rows: u32 }

fn query_run_at(run: u32) -> QueryRun {
  let at = args.runs + RUN_WORDS * run;
  return QueryRun(step_table[at + RUN_FIRST_ROW], step_table[at + RUN_COUNT]);
}
