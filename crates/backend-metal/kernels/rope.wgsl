// Rotary position embeddings (https://arxiv.org/abs/2104.09864).
//
// In each head, `args.pairs` pairs of elements are rotated, from `args.rope_start` on. With three pairs:
//
//   INTERLEAVED (GPT-J)    | a0 b0 a1 b1 a2 b2 |
//   otherwise (GPT-NeoX)   | a0 a1 a2 b0 b1 b2 |
//
// `frequencies` has one for each pair, followed by a second set for long contexts. With HAS_AXES, each pair's axis
// follows those.

// The cosine and sine of an angle that may be as large as a position.
//
// The built-in functions are far off there, and fast math would undo a range reduction in floats. So the angle
// becomes a phase in fixed point, where a full circle is 2^32 and whole circles drop out as the integer wraps.
fn cos_sin(angle: f32) -> vec2f {
  // 2^32 / 2π is 683565275.5764316.
  const PHASE_PER_RADIAN = 683565275u;
  const PHASE_PER_RADIAN_FRACTION = 0.5764316;
  const RADIANS_PER_PHASE = 1.46291808e-9;
  const QUADRANT_SHIFT = 30u;
  const HALF_QUADRANT = 1u << (QUADRANT_SHIFT - 1u);

  let whole = floor(angle);
  let phase = u32(whole) * PHASE_PER_RADIAN + u32(whole * PHASE_PER_RADIAN_FRACTION)
    + u32((angle - whole) * f32(PHASE_PER_RADIAN));

  // What is left after the nearest right angle is within π/4 of zero, where the Taylor series converge quickly.
  let quadrant = (phase + HALF_QUADRANT) >> QUADRANT_SHIFT;
  let r = f32(bitcast<i32>(phase - (quadrant << QUADRANT_SHIFT))) * RADIANS_PER_PHASE;
  let s = r * r;
  let sine = r * fma(s, fma(s, fma(s, fma(s, 1.0 / 362880.0, -1.0 / 5040.0), 1.0 / 120.0), -1.0 / 6.0), 1.0);
  let cosine = fma(s, fma(s, fma(s, fma(s, 1.0 / 40320.0, -1.0 / 720.0), 1.0 / 24.0), -0.5), 1.0);
  let in_half_circle = select(vec2f(cosine, sine), vec2f(-sine, cosine), quadrant % 2u == 1u);
  return select(in_half_circle, -in_half_circle, quadrant >= 2u);
}

// One element's share of a rotation: its result is `cos * itself + sin * partner`, where `partner` is a column.
struct Rotation { partner: u32, cos: f32, sin: f32 }

// Before `args.rope_start` the subtraction wraps.
fn is_rotated(col: u32) -> bool {
  return col % KEY_DIM - args.rope_start < 2u * args.pairs;
}

// What a pair adds to a row's position.
fn along_axis(row: Row, pair: u32) -> u32 {
  const GRID_ROW = 1u;
  const GRID_COLUMN = 2u;
  if !HAS_AXES { return 0u; }
  let axis = u32(frequencies[2u * args.pairs + pair]);
  if axis == GRID_ROW { return row.grid >> GRID_COLUMN_BITS; }
  return select(0u, extractBits(row.grid, 0u, GRID_COLUMN_BITS), axis == GRID_COLUMN);
}

fn rotation_of(row: Row, col: u32) -> Rotation {
  let i = col % KEY_DIM - args.rope_start;
  let is_second = select(i >= args.pairs, i % 2u == 1u, INTERLEAVED);
  let pair = select(i % args.pairs, i / 2u, INTERLEAVED);
  let apart = select(args.pairs, 1u, INTERLEAVED);
  let frequency = frequencies[row.is_long * args.pairs + pair];
  // `max` forces the angle to be rounded. Otherwise fast math would fuse its multiplication into `angle - whole`.
  let angle = max(max(f32(row.rope_position + along_axis(row, pair)) + args.shift, 0.0) * abs(frequency), 0.0);
  let scaled = cos_sin(angle) * vec2f(args.magnitude, select(args.magnitude, -args.magnitude, frequency < 0.0));
  return Rotation(select(col + apart, col - apart, is_second), scaled.x, select(-scaled.y, scaled.y, is_second));
}

fn store_rotated_query(row_index: u32, row: Row, col: u32) {
  var value = q[q_at(row_index) + col];
  if is_rotated(col) {
    let rotation = rotation_of(row, col);
    value = fma(value, rotation.cos, q[q_at(row_index) + rotation.partner] * rotation.sin);
  }
  y[y_at(row_index) + col] = value;
}

fn rotated_key(row_index: u32, row: Row, col: u32) -> f32 {
  let value = k[k_at(row_index) + col];
  if !is_rotated(col) { return value; }
  let rotation = rotation_of(row, col);
  return fma(value, rotation.cos, k[k_at(row_index) + rotation.partner] * rotation.sin);
}
