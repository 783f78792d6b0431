// A row of logits as a draw sees it, for the two kernels that sample. They work as gpu-kernels' sample.cuh does.
//
// A row is cut into groups of GROUP_TOKENS neighbouring tokens, and a subgroup reads one group at a time.
// summarize.wgsl reads every group once, and notes its best tokens. From those notes sample.wgsl can tell which few
// groups it has to read again. The mask, the biases and the penalties apply as a logit is read, so the logits in
// memory stay the model's own.
//
// Logits are passed around as sort keys, because fast math has no infinity to ban a token with.
//
// Constants from the host:
//   GROUP_TOKENS
//   DRAW_WORDS, ADJUSTMENT_WORDS        the lengths of those records in the step table
//   DRAW_MASK, ADJUSTMENT_BIAS, ...     the word at which each of their fields starts

// No finite number has either of these sort keys.
const BANNED = 0u;
// This beats all others, so that a logit that is not finite is noticed.
const NOT_FINITE = NONE;
// A best candidate that has not been looked for. It could be any, so this beats them all too.
const UNKNOWN = NONE;

struct Candidate { key: u32, token: u32 }
const NO_CANDIDATE = Candidate(BANNED, NONE);

// What changes the logits of one group, beside the mask.
struct GroupAdjustments {
  // The range of the draw's adjustments that are for the group's tokens.
  first: u32,
  end: u32,
  // The token that the step before chose, if it counts, and otherwise NONE.
  pending_token: u32,
}

// The notes on one group of tokens. Only those that the draw needs are made.
struct Group {
  // The best candidates by their adjusted logit, by that with noise, and by the model's own logit.
  likeliest: Candidate,
  luckiest: Candidate,
  raw_likeliest: Candidate,
  // The group's probability at the draw's temperature, as a multiple of that of `likeliest`.
  mass: f32,
  // The group's probability under the model itself, as a multiple of that of `raw_likeliest`.
  raw_mass: f32,
  adjustments: GroupAdjustments,
}

// The output that this workgroup draws for. Each kernel sets it first.
var<private> output: u32;

// A field of the output's draw. One that is absent is NONE.
fn draw_u32(field: u32) -> u32 {
  return step_table[args.draws + DRAW_WORDS * output + field];
}

fn draw_f32(field: u32) -> f32 {
  return bitcast<f32>(draw_u32(field));
}

fn adjustment_field(index: u32, field: u32) -> u32 {
  return step_table[draw_u32(DRAW_ADJUSTMENTS) + ADJUSTMENT_WORDS * index + field];
}

fn group_count() -> u32 {
  return ceil_div(args.logits_width, GROUP_TOKENS);
}

// Where a group's notes are in `groups`.
fn group_at(index: u32) -> u32 {
  return output * group_count() + index;
}

// The token after a group's last.
fn group_end(index: u32) -> u32 {
  return min((index + 1u) * GROUP_TOKENS, args.logits_width);
}

fn raw_logit(token: u32) -> f32 {
  return logits[logits_at(output) + token];
}

// The number that has this sort key.
fn value_of(key: u32) -> f32 {
  return bitcast<f32>(select(~key, key & ~F32_SIGN_MASK, key >= F32_SIGN_MASK));
}

// A tie goes to the lower token id.
fn beats(a: Candidate, b: Candidate) -> bool {
  return a.key > b.key || (a.key == b.key && a.token < b.token);
}

fn better(a: Candidate, b: Candidate) -> Candidate {
  if beats(b, a) { return b; }
  return a;
}

fn best_in_subgroup(own: Candidate) -> Candidate {
  let key = subgroupMax(own.key);
  return Candidate(key, subgroupMin(select(NONE, own.token, own.key == key)));
}

// The first adjustment from `start` up to `stop` that is for this token or a later one, or else `stop`.
fn find_adjustment(token: u32, start: u32, stop: u32) -> u32 {
  var first = start;
  var end = stop;
  while first < end {
    let middle = (first + end) / 2u;
    if adjustment_field(middle, ADJUSTMENT_TOKEN) < token { first = middle + 1u; } else { end = middle; }
  }
  return first;
}

// A mask has a bit for each token, and allows none past its end.
fn is_allowed(token: u32) -> bool {
  let words = draw_u32(DRAW_MASK_WORDS);
  if words == NONE { return true; }
  let word = token / WORD_BITS;
  return word < words && ((step_table[draw_u32(DRAW_MASK) + word] >> (token % WORD_BITS)) & 1u) == 1u;
}

// The bits of an infinity are one more than those of the greatest finite number with its sign.
fn clamp_to_finite(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  return bitcast<f32>((bits & F32_SIGN_MASK) | min(bits & ~F32_SIGN_MASK, F32_EXPONENT_MASK - 1u));
}

// The logit of a token that has been seen, and that is in the reply `count` times.
fn penalized(logit: f32, count: u32) -> f32 {
  let repetition = draw_f32(DRAW_REPETITION_PENALTY);
  let scaled = clamp_to_finite(select(logit * repetition, logit / repetition, logit > 0.0));
  if count == 0u { return scaled; }
  let penalty = strict_add(draw_f32(DRAW_PRESENCE_PENALTY), strict_mul(draw_f32(DRAW_FREQUENCY_PENALTY), f32(count)));
  return clamp_to_finite(scaled - penalty);
}

// The sort key of what the mask and `celer_core::Adjustments` make of a token's logit.
fn adjusted_key(token: u32, listed: GroupAdjustments) -> u32 {
  const MINUS_INFINITY = F32_SIGN_MASK | F32_EXPONENT_MASK;
  if !is_allowed(token) { return BANNED; }
  var logit = raw_logit(token);
  var count = NONE;
  let index = find_adjustment(token, listed.first, listed.end);
  if index < listed.end && adjustment_field(index, ADJUSTMENT_TOKEN) == token {
    let bias = adjustment_field(index, ADJUSTMENT_BIAS);
    if bias == MINUS_INFINITY { return BANNED; }
    logit = clamp_to_finite(logit + bitcast<f32>(bias));
    count = adjustment_field(index, ADJUSTMENT_COUNT);
  }
  if token == listed.pending_token { count = select(count + 1u, 1u, count == NONE); }
  if count != NONE { logit = penalized(logit, count); }
  return sort_key(logit);
}

// A token's probability, as a multiple of that of a token whose logit has the key `top`.
fn mass_of(key: u32, top: u32, temperature: f32) -> f32 {
  return exp(max(clamp_to_finite((value_of(key) - value_of(top)) / temperature), -MAX_EXP_ARGUMENT));
}

// The greatest of these is a sample from the softmax of their tokens.
fn noisy_candidate(token: u32, key: u32) -> Candidate {
  let noise = gumbel_noise(U64(draw_u32(DRAW_KEY + 1u), draw_u32(DRAW_KEY)), token);
  return Candidate(sort_key(clamp_to_finite(value_of(key) / draw_f32(DRAW_TEMPERATURE)) + noise), token);
}
