// Top-k routing for a mixture of experts, with the selection bias and the expert groups of DeepSeek-V3
// (https://arxiv.org/abs/2412.19437). A workgroup takes one row.
//
// Each expert counts those that beat it. That gives its rank with no sort, and the ranks are distinct whatever the
// scores are.
//
// Constants from the host:
//   EXPERTS
//   SCORING     one of those below
//   NORMALIZE   whether the chosen experts' weights are scaled to sum to one

const SOFTMAX_SCORES = 0u;
const SIGMOID_SCORES = 1u;
const SQRT_SOFTPLUS_SCORES = 2u;
const SOFTMAX = SCORING == SOFTMAX_SCORES;

// The sort key of an expert whose group was dropped.
const DROPPED = 0u;

// `keys` holds the experts' sort keys, and then the groups'.
const EXPERT_KEYS = 0u;
const GROUP_KEYS = EXPERTS;

var<workgroup> keys: array<u32, 2u * EXPERTS>;
var<workgroup> scores: array<f32, EXPERTS>;
// By rank.
var<workgroup> chosen_experts: array<u32, EXPERTS>;

// How many of the `count` keys at `start` beat the `index`th of them. A tie goes to the lower index.
fn rank_of(start: u32, count: u32, index: u32) -> u32 {
  let key = keys[start + index];
  var rank = 0u;
  for (var other = 0u; other < count; other++) {
    let other_key = keys[start + other];
    rank += u32((other_key > key) | ((other_key == key) & (other < index)));
  }
  return rank;
}

// The bias affects which experts are chosen, but not their weights.
fn biased_score(expert: u32) -> f32 {
  if HAS_BIAS { return scores[expert] + bias[expert]; }
  return scores[expert];
}

fn score_experts(t: Thread, row: u32) {
  let index = thread_index(t);
  var max_logit = NO_SCORE;
  var total = 0.0;
  if SOFTMAX {
    for (var e = index; e < EXPERTS; e += THREADS) { max_logit = max(max_logit, logits[logits_at(row) + e]); }
    max_logit = workgroup_max(t, vec4f(max_logit)).x;
    for (var e = index; e < EXPERTS; e += THREADS) { total += exp(logits[logits_at(row) + e] - max_logit); }
    total = workgroup_sum(t, total);
  }
  for (var e = index; e < EXPERTS; e += THREADS) {
    let logit = logits[logits_at(row) + e];
    if SOFTMAX {
      scores[e] = exp(logit - max_logit) / total;
    } else if SCORING == SIGMOID_SCORES {
      scores[e] = sigmoid(logit);
    } else {
      scores[e] = sqrt(softplus(logit));
    }
    keys[EXPERT_KEYS + e] = sort_key(biased_score(e));
  }
  workgroupBarrier();
}

// Ranks the groups by the sum of their two best scores, and drops the experts of all but the best groups.
fn drop_groups(index: u32) {
  let group_size = EXPERTS / args.groups;
  for (var group = index; group < args.groups; group += THREADS) {
    var best = NO_SCORE;
    var second = NO_SCORE;
    for (var e = group * group_size; e < (group + 1u) * group_size; e++) {
      second = max(second, min(best, biased_score(e)));
      best = max(best, biased_score(e));
    }
    keys[GROUP_KEYS + group] = sort_key(best + second);
  }
  workgroupBarrier();
  for (var e = index; e < EXPERTS; e += THREADS) {
    if rank_of(GROUP_KEYS, args.groups, e / group_size) >= args.kept_groups { keys[EXPERT_KEYS + e] = DROPPED; }
  }
  workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = thread_index(t);
  let row = t.workgroup_id.x;
  let top_k = args.expert_ids_width;
  score_experts(t, row);
  if args.kept_groups < args.groups { drop_groups(index); }

  for (var e = index; e < EXPERTS; e += THREADS) {
    let rank = rank_of(EXPERT_KEYS, EXPERTS, e);
    if rank < top_k {
      chosen_experts[rank] = e;
    }
  }
  workgroupBarrier();

  for (var rank = index; rank < top_k; rank += THREADS) {
    var sum = 0.0;
    for (var i = 0u; i < top_k; i++) { sum += scores[chosen_experts[i]]; }
    let expert = chosen_experts[rank];
    var weight = scores[expert] / select(1.0, sum + args.epsilon, NORMALIZE) * args.scale;
    if HAS_EXPERT_SCALES { weight *= expert_scales[expert]; }
    expert_ids[expert_ids_at(row) + rank] = expert;
    expert_weights[expert_weights_at(row) + rank] = weight;
  }
}
