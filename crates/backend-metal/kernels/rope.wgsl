// Turns queries and keys, and appends keys and values to the cache. A thread takes one element of the three.
//
// The plain `rope` op is this kernel with queries alone, and `kv_append` is this kernel with no pairs to turn.
//
// Constants: those of cache.wgsl; Cached, the cache's type, and CACHED_MAX; INTERLEAVED.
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
  let by = cos_sin(f32(row.position) * frequencies[row.is_long * args.pairs + pair]) * args.magnitude;
  return Turn(select(col + apart, col - apart, second), by.x, select(-by.y, by.y, second));
}

// A value past the cache's range is held at its end rather than made infinite.
fn append(row: Row, head: u32, i: u32, value: f32) {
  let entry = entry_at(row, head, row.position);
  cache_store(entry.block, entry.start + i, Cached(select(value, sign(value) * CACHED_MAX, abs(value) > CACHED_MAX)));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let r = t.group.x;
  let row = row_at(r);
  let q_col = t.group.y * THREADS + index_of(t);
  let k_col = q_col - args.q_width;
  let v_col = k_col - args.k_width;
  if q_col < args.q_width {
    var value = q[q_at(r) + q_col];
    if turns(q_col) {
      let turn = turn_of(row, q_col);
      value = fma(value, turn.cos, q[q_at(r) + turn.partner] * turn.sin);
    }
    y[y_at(r) + q_col] = value;
  } else if HAS_K && k_col < args.k_width {
    var value = k[k_at(r) + k_col];
    if turns(k_col) {
      let turn = turn_of(row, k_col);
      value = fma(value, turn.cos, k[k_at(r) + turn.partner] * turn.sin);
    }
    append(row, k_col / KEY_DIM, k_col % KEY_DIM, value);
  } else if HAS_V && v_col < args.v_width {
    append(row, v_col / VALUE_DIM, VALUE_START + v_col % VALUE_DIM, v[v_at(r) + v_col]);
  }
}
