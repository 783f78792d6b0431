// Draws a token from each row of logits, as `celer_core::Sampling` defines it, without sorting them. A workgroup
// takes one output, and starts from the notes that summarize.wgsl made. See draw.wgsl.
//
// Each filter keeps the tokens at or above a floor, which is the sort key of a logit.
//
// - Top-k's floor comes from a radix select, and min-p's from the greatest logit.
// - Top-p's is never found. The workgroup draws without it, and then adds up the mass of the tokens that are likelier
//   than the winner. If that is too much, the floor rises past the winner, and it draws again with the same noise.
//
// Every thread must call each function here that takes a `Thread`, and gets the same result.
//
// Constants from the host:
//   LOGPROBS_WORDS, LOGPROBS_CHOSEN, ...   the length of an output's record in `logprobs`, and where its fields start

// This is below the key of every logit, but above that of a banned token.
const NO_FLOOR = BANNED + 1u;
const DIGIT_BITS = 8u;
const BINS = 1u << DIGIT_BITS;
const_assert BINS <= THREADS;

var<workgroup> best_key: atomic<u32>;
var<workgroup> best_token: atomic<u32>;
var<workgroup> digit_counts: array<atomic<u32>, BINS>;

// The digits of a radix select's answer that are decided, and its rank among the keys that start with them.
struct Selection { prefix: u32, rank: u32 }
var<workgroup> selection: Selection;

fn best_in_workgroup(t: Thread, own: Candidate) -> Candidate {
  let best = best_in_subgroup(own);
  // The first barrier waits for the readers of the previous result.
  workgroupBarrier();
  if thread_index(t) == 0u {
    atomicStore(&best_key, BANNED);
    atomicStore(&best_token, NONE);
  }
  workgroupBarrier();
  if t.lane == 0u { atomicMax(&best_key, best.key); }
  workgroupBarrier();
  if t.lane == 0u && best.key == atomicLoad(&best_key) { atomicMin(&best_token, best.token); }
  workgroupBarrier();
  return Candidate(atomicLoad(&best_key), atomicLoad(&best_token));
}

fn key_of_token(token: u32) -> u32 {
  return adjusted_key(token, groups[group_at(token / GROUP_TOKENS)].adjustments);
}

// Top-k.

fn count_digit(key: u32, prefix: u32, shift: u32) {
  let digit = (key ^ prefix) >> shift;
  if digit < BINS { atomicAdd(&digit_counts[digit], 1u); }
}

fn count_group_digits(t: Thread, prefix: u32, shift: u32) {
  for (var index = thread_index(t); index < group_count(); index += THREADS) {
    count_digit(groups[group_at(index)].likeliest.key, prefix, shift);
  }
}

fn count_token_digits(t: Thread, floor: u32, prefix: u32, shift: u32) {
  for (var index = t.subgroup_id; index < group_count(); index += t.num_subgroups) {
    let group = groups[group_at(index)];
    if group.likeliest.key < floor { continue; }
    for (var token = index * GROUP_TOKENS + t.lane; token < group_end(index); token += t.subgroup_size) {
      let key = adjusted_key(token, group.adjustments);
      if key >= floor { count_digit(key, prefix, shift); }
    }
  }
}

// Decides the next digit from `digit_counts`. If there are too few keys, that is zero.
fn with_next_digit(so_far: Selection, shift: u32) -> Selection {
  var rank = so_far.rank;
  var digit = BINS - 1u;
  for (; digit > 0u; digit--) {
    let count = atomicLoad(&digit_counts[digit]);
    if rank <= count { break; }
    rank -= count;
  }
  return Selection(so_far.prefix | (digit << shift), rank);
}

// The `k`th greatest key of the groups' likeliest tokens, or of all the tokens from `floor` up. It is NO_FLOOR if
// there are fewer. A radix select decides one digit of it in each pass over the keys, from the highest down.
fn kth_greatest(t: Thread, k: u32, of_groups: bool, floor: u32) -> u32 {
  var so_far = Selection(0u, k);
  for (var decided = 0u; decided < WORD_BITS; decided += DIGIT_BITS) {
    let shift = WORD_BITS - DIGIT_BITS - decided;
    if thread_index(t) < BINS { atomicStore(&digit_counts[thread_index(t)], 0u); }
    workgroupBarrier();
    if of_groups { count_group_digits(t, so_far.prefix, shift); } else { count_token_digits(t, floor, so_far.prefix, shift); }
    workgroupBarrier();
    if thread_index(t) == 0u { selection = with_next_digit(so_far, shift); }
    so_far = workgroupUniformLoad(&selection);
  }
  return max(so_far.prefix, NO_FLOOR);
}

fn top_k_floor(t: Thread) -> u32 {
  let k = draw_u32(DRAW_TOP_K);
  if k == 0u { return NO_FLOOR; }
  // If k groups reach some logit then k tokens do, so the other groups need not be read.
  let bound = kth_greatest(t, k, true, NO_FLOOR);
  return kth_greatest(t, k, false, bound);
}

// The draw.

// The mass of the tokens at or above `floor`, in which a token whose key is `top` counts as one.
fn mass_from(t: Thread, floor: u32, top: u32) -> f32 {
  let temperature = draw_f32(DRAW_TEMPERATURE);
  let has_group_masses = floor == NO_FLOOR && draw_u32(DRAW_TOP_K) == 0u;
  var mass = 0.0;
  for (var index = t.subgroup_id; index < group_count(); index += t.num_subgroups) {
    let group = groups[group_at(index)];
    if group.likeliest.key < floor { continue; }
    if has_group_masses {
      if t.lane == 0u { mass += group.mass * mass_of(group.likeliest.key, top, temperature); }
      continue;
    }
    for (var token = index * GROUP_TOKENS + t.lane; token < group_end(index); token += t.subgroup_size) {
      let key = adjusted_key(token, group.adjustments);
      if key >= floor { mass += mass_of(key, top, temperature); }
    }
  }
  return workgroup_sum(t, mass);
}

// A sample from the softmax of the tokens at or above `floor`, of which there must be one.
fn luckiest_from(t: Thread, floor: u32) -> u32 {
  var best = NO_CANDIDATE;
  for (var index = thread_index(t); index < group_count(); index += THREADS) {
    let luckiest = groups[group_at(index)].luckiest;
    if luckiest.key == UNKNOWN || luckiest.key == BANNED { continue; }
    if key_of_token(luckiest.token) >= floor { best = better(best, luckiest); }
  }
  best = best_in_workgroup(t, best);

  // A group whose luckiest token is below the floor may have another that beats those.
  for (var index = t.subgroup_id; index < group_count(); index += t.num_subgroups) {
    let group = groups[group_at(index)];
    if group.likeliest.key < floor || !beats(group.luckiest, best) { continue; }
    for (var token = index * GROUP_TOKENS + t.lane; token < group_end(index); token += t.subgroup_size) {
      let key = adjusted_key(token, group.adjustments);
      if key >= floor { best = better(best, noisy_candidate(token, key)); }
    }
  }
  return best_in_workgroup(t, best).token;
}

fn min_p_floor(top: u32) -> u32 {
  let min_p = draw_f32(DRAW_MIN_P);
  if min_p == 0.0 { return NO_FLOOR; }
  return min(sort_key(clamp_to_finite(value_of(top) + draw_f32(DRAW_TEMPERATURE) * log(min_p))), top);
}

fn draw_token(t: Thread, likeliest: Candidate) -> u32 {
  let top = likeliest.key;
  let temperature = draw_f32(DRAW_TEMPERATURE);
  if temperature == 0.0 || !is_finite(value_of(top) / temperature) { return likeliest.token; }

  let top_p = draw_f32(DRAW_TOP_P);
  var floor = top_k_floor(t);
  var nucleus = 0.0;
  if top_p < 1.0 { nucleus = top_p * mass_from(t, floor, top); }
  floor = max(floor, min_p_floor(top));
  var winner: u32;
  loop {
    winner = luckiest_from(t, floor);
    floor = key_of_token(winner) + 1u;
    if top_p >= 1.0 || floor > top { break; }
    if mass_from(t, floor, top) < nucleus { break; }
  }
  return winner;
}

// Log-probabilities, which are of the model's own logits.

// The best of the raw candidates that `previous` beats.
fn next_likeliest(t: Thread, previous: Candidate) -> Candidate {
  var best = NO_CANDIDATE;
  for (var index = t.subgroup_id; index < group_count(); index += t.num_subgroups) {
    let likeliest = groups[group_at(index)].raw_likeliest;
    if beats(previous, likeliest) {
      best = better(best, likeliest);
      continue;
    }
    for (var token = index * GROUP_TOKENS + t.lane; token < group_end(index); token += t.subgroup_size) {
      let rival = Candidate(sort_key(raw_logit(token)), token);
      if beats(previous, rival) { best = better(best, rival); }
    }
  }
  return best_in_workgroup(t, best);
}

// The token's place among the raw candidates, from one.
fn rank_of(t: Thread, token: u32) -> u32 {
  let own = Candidate(sort_key(raw_logit(token)), token);
  // No vocabulary is too large to be counted exactly in a float.
  var likelier = 0.0;
  for (var index = t.subgroup_id; index < group_count(); index += t.num_subgroups) {
    if !beats(groups[group_at(index)].raw_likeliest, own) { continue; }
    for (var rival = index * GROUP_TOKENS + t.lane; rival < group_end(index); rival += t.subgroup_size) {
      likelier += f32(beats(Candidate(sort_key(raw_logit(rival)), rival), own));
    }
  }
  return 1u + u32(workgroup_sum(t, likelier));
}

fn report_logprobs(t: Thread, token: u32) {
  var ranked = next_likeliest(t, Candidate(NOT_FINITE, 0u));
  let top = value_of(ranked.key);
  var mass = 0.0;
  for (var index = thread_index(t); index < group_count(); index += THREADS) {
    let group = groups[group_at(index)];
    mass += group.raw_mass * mass_of(group.raw_likeliest.key, ranked.key, 1.0);
  }
  let log_mass = log(workgroup_sum(t, mass));
  let at = output * LOGPROBS_WORDS;
  let writes = thread_index(t) == 0u;
  let own_rank = rank_of(t, token);
  if writes {
    logprobs[at + LOGPROBS_CHOSEN] = bitcast<u32>(strict_add(raw_logit(token) - top, -log_mass));
    logprobs[at + LOGPROBS_RANK] = own_rank;
  }

  for (var rank = 0u; rank < draw_u32(DRAW_TOP_LOGPROBS); rank++) {
    if rank > 0u { ranked = next_likeliest(t, ranked); }
    if writes {
      logprobs[at + LOGPROBS_TOP_TOKENS + rank] = ranked.token;
      logprobs[at + LOGPROBS_TOP_LOGPROBS + rank] = bitcast<u32>(strict_add(value_of(ranked.key) - top, -log_mass));
    }
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  output = t.workgroup_id.x;
  var likeliest = NO_CANDIDATE;
  for (var index = thread_index(t); index < group_count(); index += THREADS) {
    likeliest = better(likeliest, groups[group_at(index)].likeliest);
  }
  likeliest = best_in_workgroup(t, likeliest);

  var token = NONE;
  if likeliest.key != BANNED && likeliest.key != NOT_FINITE {
    token = draw_token(t, likeliest);
    if draw_u32(DRAW_TOP_LOGPROBS) != NONE { report_logprobs(t, token); }
  }
  if thread_index(t) == 0u { chosen_tokens[draw_u32(DRAW_PLACE)] = token; }
}
