// Takes a head's state S, a STATE_ROWS x STATE_COLUMNS matrix, through the tokens of a span. The kernel that includes this
// gives those two constants, and `advance`, which updates a column with one token and returns its result.
//
// The columns of S are independent, so four neighbouring lanes keep one in registers through a whole span:
//
//               column 0   column 1  ...
//   element 0 | thread 0 | thread 4 |
//   element 1 | thread 1 | thread 5 |
//   element 2 | thread 2 | thread 6 |
//   element 3 | thread 3 | thread 7 |
//   element 4 | thread 0 | thread 4 |
//
// The grid is (rows, heads, groups of columns), and only the first row of each span has work.
//
// Constants from the host:
//   LANE_ELEMENTS   the elements of a column that one lane holds

const COLUMN_LANES = 4u;

alias LaneElements = array<f32, LANE_ELEMENTS>;

fn run_span(t: Thread) {
  let first_row = t.workgroup_id.x;
  let row = row_at(first_row);
  if !starts_span(row) { return; }
  let head = t.workgroup_id.y;
  let lane = thread_index(t) % COLUMN_LANES;
  // Lanes past the last column repeat it, so that they take part in the shuffles, and they store nothing.
  let own_column = (t.workgroup_id.z * THREADS + thread_index(t)) / COLUMN_LANES;
  let column = min(own_column, STATE_COLUMNS - 1u);
  let stores = own_column == column;
  let column_start = head * STATE_ROWS * STATE_COLUMNS + column;

  // A sequence starts from zeros, whatever its slot holds.
  var column_state: LaneElements;
  for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
    let element = COLUMN_LANES * i + lane;
    if row.position > 0u && element < STATE_ROWS {
      column_state[i] = state_load(row.slot, column_start + element * STATE_COLUMNS);
    }
  }
  for (var row_index = first_row; row_index < first_row + row.span_rows; row_index++) {
    let result = advance(row_index, head, column, lane, &column_state);
    if lane == 0u && stores { y[y_at(row_index) + head * STATE_COLUMNS + column] = result; }
    if stores && stores_state(row_index) {
      let slot = slot_of(row_index);
      for (var i = 0u; i < LANE_ELEMENTS; i++) {  // unroll
        let element = COLUMN_LANES * i + lane;
        if element < STATE_ROWS { state_store(slot, column_start + element * STATE_COLUMNS, column_state[i]); }
      }
    }
  }
}
