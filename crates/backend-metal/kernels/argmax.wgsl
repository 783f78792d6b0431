// Greedy sampling: finds each output's greatest allowed logit, in two dispatches.
//
// The first has the grid (outputs, chunks of the vocabulary), and leaves each chunk's best in `chunk_winners`. The
// second has a workgroup for each output, and picks among those.
//
// Constants from the host:
//   IS_FINAL        whether this is the second dispatch
//   THREAD_TOKENS   the tokens that a thread takes in the first

const CHUNK_TOKENS = THREADS * THREAD_TOKENS;

// No finite logit has either of these sort keys. A logit that is not finite beats all others, so that it is noticed.
const NOT_ALLOWED = 0u;
const NOT_FINITE = NONE;

struct Candidate { key: u32, token: u32 }

var<workgroup> best_key: atomic<u32>;
var<workgroup> best_token: atomic<u32>;

// A tie goes to the lower token id.
fn better(a: Candidate, b: Candidate) -> Candidate {
  let b_wins = b.key > a.key || (b.key == a.key && b.token < a.token);
  return Candidate(select(a.key, b.key, b_wins), select(a.token, b.token, b_wins));
}

fn is_allowed(mask: TokenMask, token: u32) -> bool {
  if mask.words == NONE { return true; }
  let word = token / WORD_BITS;
  return word < mask.words && ((step_table[mask.start + word] >> (token % WORD_BITS)) & 1u) == 1u;
}

fn candidate_of(output: u32, token: u32) -> Candidate {
  let logit = logits[logits_at(output) + token];
  let key = select(NOT_ALLOWED, sort_key(logit), is_allowed(token_mask_of(output), token));
  return Candidate(select(NOT_FINITE, key, is_finite(logit)), token);
}

// Leaves the best of the threads' candidates in `best_key` and `best_token`, which must hold the worst at first.
fn reduce_candidates(t: Thread, own: Candidate) {
  let subgroup_key = subgroupMax(own.key);
  workgroupBarrier();
  if t.lane == 0u { atomicMax(&best_key, subgroup_key); }
  workgroupBarrier();
  if own.key == atomicLoad(&best_key) { atomicMin(&best_token, own.token); }
  workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = thread_index(t);
  let output = t.workgroup_id.x;
  let chunks = ceil_div(args.logits_width, CHUNK_TOKENS);
  if index == 0u {
    atomicStore(&best_key, NOT_ALLOWED);
    atomicStore(&best_token, NONE);
  }

  var own = Candidate(NOT_ALLOWED, NONE);
  if IS_FINAL {
    for (var chunk = index; chunk < chunks; chunk += THREADS) {
      own = better(own, chunk_winners[output * chunks + chunk]);
    }
  } else {
    for (var n = 0u; n < THREAD_TOKENS; n++) {  // unroll
      let token = t.workgroup_id.y * CHUNK_TOKENS + n * THREADS + index;
      own = better(own, candidate_of(output, min(token, args.logits_width - 1u)));
    }
  }
  reduce_candidates(t, own);

  if index > 0u { return; }
  let best = Candidate(atomicLoad(&best_key), atomicLoad(&best_token));
  if IS_FINAL {
    chosen_tokens[output] = select(best.token, NONE, best.key == NOT_ALLOWED || best.key == NOT_FINITE);
  } else {
    chunk_winners[output * chunks + t.workgroup_id.y] = best;
  }
}
