// Ops with a thread for each element of the result. The grid is rows, and runs of columns.
//
// Constants: OP, one of those below; GATE.
#include "gate.wgsl"

const ADD = 0u;
const SCALE = 1u;
const GATED = 2u;
const CONCAT = 3u;
const SELECT_ROWS = 4u;
const EXPERT_SUM = 5u;

fn concat(row: u32, col: u32) -> f32 {
  let a_dim = args.a_width / args.heads;
  let b_dim = args.b_width / args.heads;
  let head = col / (a_dim + b_dim);
  let i = col % (a_dim + b_dim);
  if i < a_dim { return a[a_at(row) + head * a_dim + i]; }
  return b[b_at(row) + head * b_dim + i - a_dim];
}

fn expert_sum(row: u32, col: u32) -> f32 {
  var sum = 0.0;
  for (var i = 0u; i < args.b_width; i++) { sum = fma(b[b_at(row) + i], a[a_at(row) + i * args.y_width + col], sum); }
  return sum;
}

fn element(row: u32, col: u32) -> f32 {
  if OP == ADD { return fma(args.factor, b[b_at(row) + col], a[a_at(row) + col]); }
  if OP == SCALE { return capped(a[a_at(row) + col] * args.factor, args.cap); }
  if OP == GATED { return gated(a[a_at(row) + col / (args.b_width / args.a_width)], b[b_at(row) + col]); }
  if OP == CONCAT { return concat(row, col); }
  if OP == SELECT_ROWS { return a[a_at(batch[args.selected + row]) + col]; }
  return expert_sum(row, col);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let col = t.group.y * THREADS + index_of(t);
  if col < args.y_width { y[y_at(t.group.x) + col] = element(t.group.x, col); }
}
