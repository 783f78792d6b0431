// The first kernel of sampling, and the only one that reads every logit. It fills in a `Group` for each group of
// tokens. See draw.wgsl.
//
// The grid is (outputs, runs of groups).
//
// Constants from the host:
//   WORKGROUP_GROUPS   the groups in a run

fn group_adjustments(index: u32) -> GroupAdjustments {
  let count = draw_u32(DRAW_ADJUSTMENT_COUNT);
  let first = find_adjustment(index * GROUP_TOKENS, 0u, count);
  let end = find_adjustment(group_end(index), first, min(first + GROUP_TOKENS, count));
  // The next kernel overwrites the tokens of the step before, so it finds this one in the group.
  var pending_token = NONE;
  if draw_u32(DRAW_PENDING) != NONE { pending_token = chosen_tokens[draw_u32(DRAW_PENDING)]; }
  return GroupAdjustments(first, end, pending_token);
}

// A group's notes, apart from its masses.
fn find_best(t: Thread, index: u32) -> Group {
  // With top-k the luckiest of a group is hardly ever kept, so the noise is left for the few that are.
  let needs_noise = draw_f32(DRAW_TEMPERATURE) > 0.0 && draw_u32(DRAW_TOP_K) == 0u;
  var group = Group(NO_CANDIDATE, NO_CANDIDATE, NO_CANDIDATE, 0.0, 0.0, group_adjustments(index));
  for (var token = index * GROUP_TOKENS + t.lane; token < group_end(index); token += t.subgroup_size) {
    let raw = raw_logit(token);
    let key = select(NOT_FINITE, adjusted_key(token, group.adjustments), is_finite(raw));
    group.raw_likeliest = better(group.raw_likeliest, Candidate(sort_key(raw), token));
    group.likeliest = better(group.likeliest, Candidate(key, token));
    if needs_noise && key != BANNED { group.luckiest = better(group.luckiest, noisy_candidate(token, key)); }
  }
  group.raw_likeliest = best_in_subgroup(group.raw_likeliest);
  group.likeliest = best_in_subgroup(group.likeliest);
  group.luckiest = best_in_subgroup(group.luckiest);
  if !needs_noise { group.luckiest.key = UNKNOWN; }
  return group;
}

fn mass_of_group(t: Thread, index: u32, group: Group) -> f32 {
  var mass = 0.0;
  for (var token = index * GROUP_TOKENS + t.lane; token < group_end(index); token += t.subgroup_size) {
    let key = adjusted_key(token, group.adjustments);
    if key != BANNED { mass += mass_of(key, group.likeliest.key, draw_f32(DRAW_TEMPERATURE)); }
  }
  return subgroupAdd(mass);
}

fn raw_mass_of_group(t: Thread, index: u32, group: Group) -> f32 {
  var mass = 0.0;
  for (var token = index * GROUP_TOKENS + t.lane; token < group_end(index); token += t.subgroup_size) {
    mass += mass_of(sort_key(raw_logit(token)), group.raw_likeliest.key, 1.0);
  }
  return subgroupAdd(mass);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  output = t.workgroup_id.x;
  let needs_mass = draw_f32(DRAW_TEMPERATURE) > 0.0 && draw_f32(DRAW_TOP_P) < 1.0 && draw_u32(DRAW_TOP_K) == 0u;
  let first = t.workgroup_id.y * WORKGROUP_GROUPS;
  let end = min(first + WORKGROUP_GROUPS, group_count());
  for (var index = first + t.subgroup_id; index < end; index += t.num_subgroups) {
    var group = find_best(t, index);
    if needs_mass { group.mass = mass_of_group(t, index, group); }
    if draw_u32(DRAW_TOP_LOGPROBS) != NONE { group.raw_mass = raw_mass_of_group(t, index, group); }
    if t.lane == 0u { groups[group_at(index)] = group; }
  }
}
