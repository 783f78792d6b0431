// The ops with which a vision tower starts and ends, and the one that brings its features to the text. A thread takes
// one element, and the grid is (rows, groups of columns).
//
// Constants from the host:
//   OP   one of those below

const UNPACK_PIXELS = 0u;
const MERGE_SIDE_BY_SIDE = 1u;
const MERGE_INTERLEAVED = 2u;
const MERGE_MEAN = 3u;
const STORE_FEATURES = 4u;
const REPLACE_WITH_FEATURES = 5u;
const ADD_FEATURES = 6u;

const CHANNELS = 3u;

// `normalization` has each channel's mean, and then each one's deviation.
fn pixel(row: u32, col: u32) -> f32 {
  let byte = extractBits(words[words_at(row) + col / 4u], 8u * (col % 4u), 8u);
  return (f32(byte) - normalization[col % CHANNELS]) / normalization[CHANNELS + col % CHANNELS];
}

fn mean(first: u32, col: u32) -> f32 {
  var sum = 0.0;
  for (var member = 0u; member < args.group; member++) { sum += x[x_at(first + member) + col]; }
  return sum / f32(args.group);
}

fn spliced(row: u32, col: u32) -> f32 {
  let own = x[x_at(row) + col];
  let stored = row_at(row).feature_row;
  if stored == NO_FEATURES { return own; }
  let feature = store[store_at(stored) + col];
  return select(feature, own + feature, OP == ADD_FEATURES);
}

fn result_at(row: u32, col: u32) -> f32 {
  let first = row * args.group;
  if OP == UNPACK_PIXELS { return pixel(row, col); }
  if OP == MERGE_SIDE_BY_SIDE { return x[x_at(first + col / args.x_width) + col % args.x_width]; }
  if OP == MERGE_INTERLEAVED { return x[x_at(first + col % args.group) + col / args.group]; }
  if OP == MERGE_MEAN { return mean(first, col); }
  return spliced(row, col);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let col = t.workgroup_id.y * THREADS + thread_index(t);
  if OP == STORE_FEATURES {
    let stored = row_at(row * args.group).feature_row;
    if stored != NO_FEATURES && col < args.x_width { store[store_at(stored) + col] = x[x_at(row) + col]; }
  } else if col < args.y_width {
    y[y_at(row) + col] = result_at(row, col);
  }
}
