// Chooses the TOP_K groups of tokens whose keys suit a row's queries best, as in DeepSeek-V3.2
// (https://arxiv.org/abs/2512.02556).
//
// A workgroup takes a row, and keeps a list of candidates in the order of the sequence. It appends a batch of groups,
// drops all but the best TOP_K, and goes on to the next batch. So a row of any length needs no more memory than that
// list.
//
// Constants from the host:
//   TOP_K

const BATCH = 2u * THREADS;
// The neighbouring candidates that one thread looks after.
const EACH = (TOP_K + BATCH + THREADS - 1u) / THREADS;

// `key` is the sort key of its score, or zero in a place with no candidate.
struct Candidate { key: u32, group: u32 }

var<workgroup> list: array<Candidate, TOP_K + BATCH>;
// For each thread, how many of its candidates beat the worst that is kept, and how many tie with it.
var<workgroup> counts: array<vec2u, THREADS>;
var<workgroup> whole_groups: u32;

fn score_group(row_index: u32, group: u32) -> Candidate {
  let entry = entry_at(row_at(row_index), 0u, (group + 1u) * args.period - 1u);
  var score = 0.0;
  for (var head = 0u; head < args.q_width / KEY_DIM; head++) {
    var weight = 1.0;
    if HAS_HEAD_WEIGHTS { weight = head_weights[head_weights_at(row_index) + head]; }
    score = fma(max(key_dot(q_at(row_index) + head * KEY_DIM, entry), 0.0), weight, score);
  }
  return Candidate(max(sort_key(score), 1u), group);
}

// Keeps the best TOP_K of the first `count` candidates, in their order. Every thread must make the call.
fn keep_best(t: Thread, count: u32) {
  let index = thread_index(t);
  var own: array<Candidate, EACH>;
  for (var i = 0u; i < EACH; i++) {
    if index * EACH + i < count { own[i] = list[index * EACH + i]; }
  }

  // This finds the key of the worst that is kept, from its highest bit down.
  var threshold = 0u;
  for (var bit = F32_SIGN_MASK; bit > 0u; bit /= 2u) {
    var reaching = 0.0;
    for (var i = 0u; i < EACH; i++) { reaching += f32(own[i].key >= (threshold | bit)); }
    threshold |= select(0u, bit, workgroup_sum(t, reaching) >= f32(TOP_K));
  }
  var own_counts = vec2u(0u);
  for (var i = 0u; i < EACH; i++) { own_counts += vec2u(u32(own[i].key > threshold), u32(own[i].key == threshold)); }
  counts[index] = own_counts;
  workgroupBarrier();

  // The earliest of those that tie with it fill the places that the better ones leave.
  var tie_places = TOP_K;
  var before = vec2u(0u);
  for (var other = 0u; other < THREADS; other++) {
    tie_places -= counts[other].x;
    if other < index { before += counts[other]; }
  }
  var place = before.x + min(before.y, tie_places);
  for (var i = 0u; i < EACH; i++) {
    let ties = own[i].key == threshold;
    if own[i].key > threshold || (ties && before.y < tie_places) {
      list[place] = own[i];
      place++;
    }
    before.y += u32(ties);
  }
  workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row_index = t.workgroup_id.x;
  if thread_index(t) == 0u { whole_groups = (row_at(row_index).position + 1u) / args.period; }
  let groups = workgroupUniformLoad(&whole_groups);
  let takes_all = groups <= TOP_K;
  for (var first = 0u; first < groups && !takes_all; first += BATCH) {
    let kept = min(first, TOP_K);
    let added = min(groups - first, BATCH);
    for (var i = thread_index(t); i < added; i += THREADS) { list[kept + i] = score_group(row_index, first + i); }
    workgroupBarrier();
    if kept + added > TOP_K { keep_best(t, kept + added); }
  }
  for (var i = thread_index(t); i < min(groups, TOP_K); i += THREADS) {
    chosen[chosen_at(row_index) + i] = select(list[i].group, i, takes_all);
  }
}
