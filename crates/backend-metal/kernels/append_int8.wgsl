// What rope.wgsl does, for an int8 cache. The grid is rows, then each head of the cache and after those the queries.
//
// Constants: those of turn.wgsl.
#include "reduce.wgsl"
#include "turn.wgsl"

const FOURS = ENTRY / 4u - 2u;

var<workgroup> fours: array<vec4f, FOURS>;

// Element `i` of a head's entry.
fn element(r: u32, row: Row, head: u32, i: u32) -> f32 {
  if i < KEY_DIM { return turned_key(r, row, head * KEY_DIM + i); }
  if HAS_V && i - VALUE_START < VALUE_DIM { return v[v_at(r) + head * VALUE_DIM + i - VALUE_START]; }
  return 0.0;
}

fn greatest(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let r = t.group.x;
  let row = row_at(r);
  let head = t.group.y;
  let heads = args.k_width / KEY_DIM;
  if head >= heads {
    let col = (head - heads) * THREADS + index_of(t);
    if col < args.q_width { turn_query(r, row, col); }
    return;
  }

  var own_peaks = vec2f(1e-30);
  for (var four = index_of(t); four < FOURS; four += THREADS) {
    var values: vec4f;
    for (var i = 0u; i < 4u; i++) {  // unroll
      values[i] = element(r, row, head, 4u * four + i);
    }
    fours[four] = values;
    let of_values = select(vec4f(0.0), abs(values), are_values(four));
    own_peaks = max(own_peaks, vec2f(greatest(abs(values) - of_values), greatest(of_values)));
  }
  let peaks = workgroup_max(t, own_peaks.xyxy).xy;

  let entry = entry_at(row, head, row.position);
  for (var four = index_of(t); four < FOURS; four += THREADS) {
    cache_store(entry.block, entry.start / 4u + four, pack4x8snorm(fours[four] / peaks_of(four, peaks)));
  }
  if index_of(t) < 2u { cache_store(entry.block, entry.start / 4u + FOURS + index_of(t), bitcast<u32>(peaks[index_of(t)])); }
}
