// Finds each output's greatest allowed logit, in two dispatches. The grid of the first is outputs, and runs of
// tokens. With LAST it is outputs alone, and picks among those runs' winners.
//
// Constants: LAST; EACH, the tokens that a thread takes.

// A candidate is an ordered key and a token. No finite logit has either of these keys.
const NO_KEY = 0u;
const NOT_FINITE = NONE;

var<workgroup> best: array<atomic<u32>, 2>;

// A tie goes to the lower id.
fn better(a: vec2u, b: vec2u) -> vec2u { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }

fn candidate(output: u32, token: u32) -> vec2u {
  let logit = logits[logits_at(output) + token];
  // The last two words of an output's draw: where its mask is, and how long, or NONE.
  let mask = batch[args.draws + 8u * output + 6u];
  let words = batch[args.draws + 8u * output + 7u];
  let allowed = words == NONE || (token / 32u < words && ((batch[mask + token / 32u] >> (token % 32u)) & 1u) == 1u);
  let finite = (bitcast<u32>(logit) & 0x7f800000u) != 0x7f800000u;
  return vec2u(select(NOT_FINITE, select(NO_KEY, ordered(logit), allowed), finite), token);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = index_of(t);
  let output = t.group.x;
  let runs = ceil_div(args.logits_width, THREADS * EACH);
  if index == 0u {
    atomicStore(&best[0], NO_KEY);
    atomicStore(&best[1], NONE);
  }
  var own = vec2u(NO_KEY, NONE);
  if LAST {
    for (var run = index; run < runs; run += THREADS) { own = better(own, winners[output * runs + run]); }
  } else {
    for (var i = 0u; i < EACH; i++) {  // unroll
      own = better(own, candidate(output, min((t.group.y * EACH + i) * THREADS + index, args.logits_width - 1u)));
    }
  }

  let top = subgroupMax(own.x);
  workgroupBarrier();
  if t.lane == 0u { atomicMax(&best[0], top); }
  workgroupBarrier();
  let key = atomicLoad(&best[0]);
  if own.x == key { atomicMin(&best[1], own.y); }
  workgroupBarrier();
  if index > 0u { return; }
  let token = atomicLoad(&best[1]);
  if LAST {
    chosen[output] = select(token, NONE, key == NO_KEY || key == NOT_FINITE);
  } else {
    winners[output * runs + t.group.y] = vec2u(key, token);
  }
}
