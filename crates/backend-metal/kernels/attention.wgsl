// Attention for one row and four query heads that share their keys, at any head size. Each vector and matrix here
// has a component or a column for each of those heads.
//
// With SHORT, the grid is the rows of short spans, fours of heads and splits, and merge.wgsl finishes the work.
// Otherwise it is a run's rows, fours of heads and runs, and SPLITS is one.
//
// Constants: those of scores.wgsl; SHORT; KEY_EACH, the fours of a key that a lane takes; VALUE_TEAMS, the threads
// that share a four of the values, and VALUE_EACH, the keys that each of those takes.
#include "reduce.wgsl"
#include "scores.wgsl"

const KEY_FOURS = (KEY_DIM + 3u) / 4u;
const VALUE_FOURS = (VALUE_DIM + 3u) / 4u;
const_assert THREADS == 4u * KEYS;

var<workgroup> queries: array<vec4f, 4u * KEY_FOURS>;
var<workgroup> weights: array<vec4f, KEYS>;
var<workgroup> team_sums: array<vec4f, THREADS>;
var<workgroup> team_totals: array<vec4f, VALUE_TEAMS>;

// Four neighbouring lanes take a key, and all get its scores.
fn scores_of(entry: Entry, lane: u32) -> vec4f {
  var dots = vec4f(0.0);
  for (var i = 0u; i < KEY_EACH; i++) {  // unroll
    let four = 4u * i + lane;
    if KEY_FOURS % 4u == 0u || four < KEY_FOURS {
      let at = 4u * four;
      dots += mat4x4f(queries[at], queries[at + 1u], queries[at + 2u], queries[at + 3u]) * four_at(entry, four);
    }
  }
  dots += subgroupShuffleXor(dots, 1u);
  dots += subgroupShuffleXor(dots, 2u);
  return vec4f(score(dots.x), score(dots.y), score(dots.z), score(dots.w));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = index_of(t);
  var r: u32;
  if SHORT {
    r = batch[args.short_rows + t.group.x];
  } else {
    let run = run_at(t.group.z);
    if t.group.x >= run.rows { return; }
    r = run.first + t.group.x;
  }
  let row = row_at(r);
  let split = select(0u, t.group.z, SHORT);
  if split >= splits_used(row.position) { return; }
  let sharing = heads() / args.cache_heads;
  let cache_head = t.group.y / ceil_div(sharing, 4u);
  let first_head = cache_head * sharing + t.group.y % ceil_div(sharing, 4u) * 4u;
  let last_head = (cache_head + 1u) * sharing - 1u;

  for (var i = index; i < 4u * KEY_FOURS; i += THREADS) {
    var query = vec4f(0.0);
    for (var h = 0u; h < 4u; h++) {  // unroll
      if i < KEY_DIM { query[h] = q[q_at(r) + min(first_head + h, last_head) * KEY_DIM + i]; }
    }
    queries[i] = query;
  }
  workgroupBarrier();

  let start = window_start(row.position);
  let team = index / VALUE_FOURS;
  let four = index % VALUE_FOURS;
  var top = vec4f(NO_SCORE);
  var total = vec4f(0.0);
  var sums: array<vec4f, 4>;
  for (var first = (start / KEYS + split) * KEYS; first <= row.position; first += SPLITS * KEYS) {
    // A key that is out of sight may hold anything, so one in sight is read in its place, with no weight.
    let position = first + index / 4u;
    let seen = clamp(position, start, row.position);
    let scores = scores_of(entry_at(row, cache_head, seen), index % 4u);
    let new_top = max(top, workgroup_max(t, scores));
    if index % 4u == 0u { weights[index / 4u] = select(vec4f(0.0), exp(scores - new_top), seen == position); }
    workgroupBarrier();

    let fade = exp(top - new_top);
    top = new_top;
    total *= fade;
    for (var h = 0u; h < 4u; h++) {  // unroll
      sums[h] *= fade[h];
    }
    for (var i = 0u; i < VALUE_EACH; i++) {  // unroll
      let key = i * VALUE_TEAMS + team;
      let value = four_at(entry_at(row, cache_head, clamp(first + key, start, row.position)), VALUE_START / 4u + four);
      let weight = select(vec4f(0.0), weights[key % KEYS], key < KEYS);
      total += weight;
      for (var h = 0u; h < 4u; h++) {  // unroll
        sums[h] = fma(vec4f(weight[h]), value, sums[h]);
      }
    }
  }

  if four == 0u && team < VALUE_TEAMS { team_totals[team] = total; }
  for (var h = 0u; h < 4u; h++) {  // unroll
    let head = first_head + h;
    workgroupBarrier();
    team_sums[index] = sums[h];
    workgroupBarrier();
    for (var i = index; i < VALUE_DIM && head <= last_head; i += THREADS) {
      var sum = 0.0;
      var weight = 0.0;
      for (var other = 0u; other < VALUE_TEAMS; other++) {
        sum += team_sums[other * VALUE_FOURS + i / 4u][i % 4u];
        weight += team_totals[other][h];
      }
      if SHORT {
        let at = partial_at(t.group.x, head, split);
        partials[at + i] = sum;
        if i == 0u {
          partials[at + VALUE_DIM] = top[h];
          partials[at + VALUE_DIM + 1u] = weight;
        }
      } else {
        y[y_at(r) + head * VALUE_DIM + i] = sum / (weight + exp(min(sink(head) - top[h], 80.0)));
      }
    }
  }
}
