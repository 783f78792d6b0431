// Ops with a thread for each element of the result. The grid is (rows, groups of columns).
//
// Constants from the host:
//   OP   one of those below

const ADD = 0u;
const SCALE = 1u;
const GATED = 2u;
const CONCAT = 3u;
const SELECT_ROWS = 4u;
const EXPERT_SUM = 5u;
const POSITION_SCALE = 6u;
const CLAMP = 7u;
const STANDARDIZE = 8u;

// The gates are in `a`, which may have one for a whole head of `b`.
fn gated(row: u32, col: u32) -> f32 {
  let cols_per_gate = args.b_width / args.a_width;
  return gated_activation(a[a_at(row) + col / cols_per_gate], b[b_at(row) + col]);
}

// Each head of the result is that head of `a`, followed by that head of `b`.
fn concat(row: u32, col: u32) -> f32 {
  let a_dim = args.a_width / args.heads;
  let b_dim = args.b_width / args.heads;
  let head = col / (a_dim + b_dim);
  let i = col % (a_dim + b_dim);
  if i < a_dim { return a[a_at(row) + head * a_dim + i]; }
  return b[b_at(row) + head * b_dim + i - a_dim];
}

// Adds up the experts' outputs in `a`, with the routing weights in `b`.
fn expert_sum(row: u32, col: u32) -> f32 {
  var sum = 0.0;
  for (var slot = 0u; slot < args.b_width; slot++) {
    sum = fma(b[b_at(row) + slot], a[a_at(row) + slot * args.y_width + col], sum);
  }
  return sum;
}

fn position_scale(row: u32, col: u32) -> f32 {
  let periods = row_at(row).position / args.period;
  return a[a_at(row) + col] * fma(args.factor, log(f32(1u + periods)), 1.0);
}

// `constants` has the least value and the greatest. Unlike `clamp`, this keeps a NaN.
fn clamped(x: f32) -> f32 {
  return select(select(x, constants[0], x < constants[0]), constants[1], x > constants[1]);
}

// `constants` has each column's bias, and then each one's gain.
fn standardized(row: u32, col: u32) -> f32 {
  return (a[a_at(row) + col] - constants[col]) * constants[args.a_width + col];
}

fn result_at(row: u32, col: u32) -> f32 {
  if OP == ADD { return fma(args.factor, b[b_at(row) + col], a[a_at(row) + col]); }
  if OP == SCALE { return softcap(a[a_at(row) + col] * args.factor, args.cap); }
  if OP == POSITION_SCALE { return position_scale(row, col); }
  if OP == CLAMP { return clamped(a[a_at(row) + col]); }
  if OP == STANDARDIZE { return standardized(row, col); }
  if OP == GATED { return gated(row, col); }
  if OP == CONCAT { return concat(row, col); }
  if OP == SELECT_ROWS { return a[a_at(selected_row(row)) + col]; }
  return expert_sum(row, col);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let col = t.workgroup_id.y * THREADS + thread_index(t);
  if col < args.y_width { y[y_at(row) + col] = result_at(row, col); }
}
