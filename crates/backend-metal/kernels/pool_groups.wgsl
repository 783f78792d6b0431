// The mean over each group of tokens so far, weighted by the softmax of their gates.
//
// A thread takes one channel of the result through a whole span. The grid is (rows, groups of channels), and only the
// first row of each span has work. The state is a `Mean` for each channel of the input.
//
// Constants from the host:
//   OVERLAPS   whether the first half of the input goes to the next group

// An online softmax.
struct Mean { greatest: f32, total: f32, sum: f32 }

const EMPTY = Mean(NO_SCORE, 0.0, 0.0);

fn load_mean(row: Row, column: u32) -> Mean {
  if row.position == 0u { return EMPTY; }
  let at = 3u * column;
  return Mean(state_load(row.slot, at), state_load(row.slot, at + 1u), state_load(row.slot, at + 2u));
}

fn store_mean(slot: u32, column: u32, mean: Mean) {
  state_store(slot, 3u * column, mean.greatest);
  state_store(slot, 3u * column + 1u, mean.total);
  state_store(slot, 3u * column + 2u, mean.sum);
}

// `place` is the token's place in its group.
fn with_token(mean: Mean, row_index: u32, place: u32, column: u32) -> Mean {
  var gate = 0.0;
  if HAS_GATES { gate = gates[gates_at(row_index) + column]; }
  if HAS_GATE_BIAS { gate += gate_bias[place * args.values_width + column]; }
  let greatest = max(mean.greatest, gate);
  let old_share = exp(max(mean.greatest - greatest, -MAX_EXP_ARGUMENT));
  let share = exp(max(gate - greatest, -MAX_EXP_ARGUMENT));
  let value = values[values_at(row_index) + column];
  return Mean(greatest, fma(mean.total, old_share, share), fma(mean.sum, old_share, value * share));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let first_row = t.workgroup_id.x;
  let row = row_at(first_row);
  let channel = t.workgroup_id.y * THREADS + thread_index(t);
  if !starts_span(row) || channel >= args.y_width { return; }

  let own_column = select(channel, args.y_width + channel, OVERLAPS);
  var current = load_mean(row, own_column);
  var next = EMPTY;
  if OVERLAPS { next = load_mean(row, channel); }
  for (var time = 0u; time < row.span_rows; time++) {
    let place = (row.position + time) % args.period;
    if place == 0u {
      current = next;
      next = EMPTY;
    }
    current = with_token(current, first_row + time, place, own_column);
    if OVERLAPS { next = with_token(next, first_row + time, place, channel); }
    y[y_at(first_row + time) + channel] = current.sum / current.total;
    if stores_state(first_row + time) {
      store_mean(slot_of(first_row + time), own_column, current);
      if OVERLAPS { store_mean(slot_of(first_row + time), channel, next); }
    }
  }
}
