// Chooses each row's experts. A workgroup takes a row. Every expert counts those that beat it, which gives its rank
// with no sort, and one distinct rank each whatever the scores are.
//
// Constants: EXPERTS; SOFTMAX; NORMALIZE.
#include "reduce.wgsl"

var<workgroup> scores: array<f32, EXPERTS>;
var<workgroup> taken: array<f32, EXPERTS>;
// The experts' keys, and then the groups'.
var<workgroup> keys: array<u32, 2u * EXPERTS>;

// How many of the `count` keys at `start` come before the one at `index` among them.
fn rank_of(start: u32, count: u32, index: u32) -> u32 {
  let key = keys[start + index];
  var rank = 0u;
  for (var other = 0u; other < count; other++) {
    let rival = keys[start + other];
    rank += u32((rival > key) | ((rival == key) & (other < index)));
  }
  return rank;
}

fn biased(expert: u32) -> f32 {
  if HAS_BIAS { return scores[expert] + bias[expert]; }
  return scores[expert];
}

fn drop_groups(index: u32) {
  let size = EXPERTS / args.groups;
  for (var group = index; group < args.groups; group += THREADS) {
    var best = NO_SCORE;
    var second = NO_SCORE;
    for (var e = group * size; e < (group + 1u) * size; e++) {
      second = max(second, min(best, biased(e)));
      best = max(best, biased(e));
    }
    keys[EXPERTS + group] = ordered(best + second);
  }
  workgroupBarrier();
  for (var e = index; e < EXPERTS; e += THREADS) {
    if rank_of(EXPERTS, args.groups, e / size) >= args.kept_groups { keys[e] = 0u; }
  }
  workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = index_of(t);
  let row = t.group.x;
  var top = NO_SCORE;
  var total = 0.0;
  if SOFTMAX {
    for (var e = index; e < EXPERTS; e += THREADS) { top = max(top, logits[logits_at(row) + e]); }
    top = workgroup_max(t, vec4f(top)).x;
    for (var e = index; e < EXPERTS; e += THREADS) { total += exp(logits[logits_at(row) + e] - top); }
    total = workgroup_sum(t, total);
  }
  for (var e = index; e < EXPERTS; e += THREADS) {
    let logit = logits[logits_at(row) + e];
    if SOFTMAX { scores[e] = exp(logit - top) / total; } else { scores[e] = sigmoid(logit); }
    keys[e] = ordered(biased(e));
  }
  workgroupBarrier();
  if args.kept_groups < args.groups { drop_groups(index); }

  for (var e = index; e < EXPERTS; e += THREADS) {
    let rank = rank_of(0u, EXPERTS, e);
    if rank < args.ids_width {
      ids[ids_at(row) + rank] = e;
      taken[rank] = scores[e];
    }
  }
  workgroupBarrier();
  for (var rank = index; rank < args.ids_width; rank += THREADS) {
    var sum = 0.0;
    for (var i = 0u; i < args.ids_width; i++) { sum += taken[i]; }
    shares[shares_at(row) + rank] = taken[rank] / select(1.0, sum + 1e-20, NORMALIZE) * args.scale;
  }
}
