// Rotary positions.
//
// Constants: those of cache.wgsl; INTERLEAVED.
#include "cache.wgsl"

// The cosine and sine of an angle that may be as large as a position. The built-in functions are far off there,
// and fast math would undo a reduction in floats, so whole turns are dropped in fixed point.
fn cos_sin(angle: f32) -> vec2f {
  // 2^32 / 2π is 683565275.5764316.
  let whole = floor(angle);
  let turn = u32(whole) * 683565275u + u32(whole * 0.5764316) + u32((angle - whole) * 683565275.0);
  let quarter = (turn + 0x20000000u) >> 30u;
  let r = f32(bitcast<i32>(turn - (quarter << 30u))) * 1.46291808e-9;
  let s = r * r;
  let sine = r * fma(s, fma(s, fma(s, fma(s, 1.0 / 362880.0, -1.0 / 5040.0), 1.0 / 120.0), -1.0 / 6.0), 1.0);
  let cosine = fma(s, fma(s, fma(s, fma(s, 1.0 / 40320.0, -1.0 / 720.0), 1.0 / 24.0), -0.5), 1.0);
  let turned = select(vec2f(cosine, sine), vec2f(-sine, cosine), (quarter & 1u) == 1u);
  return select(turned, -turned, quarter >= 2u);
}

// An element's part in the rotation: its result is `cos * itself + sin * partner`.
struct Turn { partner: u32, cos: f32, sin: f32 }

fn turns(col: u32) -> bool { return col % KEY_DIM - args.start < 2u * args.pairs; }

fn turn_of(row: Row, col: u32) -> Turn {
  let i = col % KEY_DIM - args.start;
  let second = select(i >= args.pairs, i % 2u == 1u, INTERLEAVED);
  let pair = select(i % args.pairs, i / 2u, INTERLEAVED);
  let apart = select(args.pairs, 1u, INTERLEAVED);
  // `max` keeps the product rounded, which fast math would otherwise fuse into `angle - whole`.
  let angle = max(f32(row.position) * frequencies[row.is_long * args.pairs + pair], 0.0);
  let by = cos_sin(angle) * args.magnitude;
  return Turn(select(col + apart, col - apart, second), by.x, select(-by.y, by.y, second));
}

// Stores one element of a row's turned queries.
fn turn_query(r: u32, row: Row, col: u32) {
  var value = q[q_at(r) + col];
  if turns(col) {
    let turn = turn_of(row, col);
    value = fma(value, turn.cos, q[q_at(r) + turn.partner] * turn.sin);
  }
  y[y_at(r) + col] = value;
}

fn turned_key(r: u32, row: Row, col: u32) -> f32 {
  let value = k[k_at(r) + col];
  if !turns(col) { return value; }
  let turn = turn_of(row, col);
  return fma(value, turn.cos, k[k_at(r) + turn.partner] * turn.sin);
}
