// Draws a token from each row of logits, as `celer_core::Sampling` defines it.
//
// `pick` finds the greatest logit. For rows with a temperature, `narrow` then finds the lowest logit that
// top-k or top-p keeps, 11 bits a launch, and `pick` runs again with noise. Blocks combine their results with
// integer atomics only, so the order in which they finish doesn't matter.
#include "step.cuh"

constexpr int THREADS = 256, EACH = 8;
constexpr int BINS = THREADS * EACH;

HOST_STRUCT(Draw);

// A row's progress. `best`, `bins` and `arrivals` are zero between launches.
struct Search {
  u64 bins[BINS];
  u64 best;
  u64 wanted;  // how much of the filter's count or mass must still be found at or below `prefix`
  float top;
  u32 floor;   // the ordered key of the lowest logit kept so far
  u32 prefix;  // the next floor's known bits
  u32 arrivals;
};

// Calls `visit(token, logit, allowed)` for this thread's share of a row.
template <class Visit> DEVICE void each_token(const Row* rows, const Draw& draw, Rows<float> logits, Visit visit) {
  const u32* mask = (const u32*)rows + draw.mask;
  const int first = blockIdx.y * BINS + threadIdx.x;
  float loaded[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) loaded[i] = logits[blockIdx.x][min(first + i * THREADS, logits.width - 1)];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int token = first + i * THREADS;
    if (token >= logits.width) break;
    visit(token, loaded[i], draw.mask_words < 0 || (token / 32 < draw.mask_words && mask[token / 32] >> token % 32 & 1));
  }
}

DEVICE float gumbel(const Draw& draw, int token) {
  u64 z = (draw.key[0] | (u64)draw.key[1] << 32) + (token + 1ull) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return -logf(-logf((u32(z >> 41) + 0.5f) / (1 << 23)));
}

KERNEL(THREADS) pick(const Row* rows, const Draw* draws, Rows<float> logits, Search* searches, u32* chosen, int noisy) {
  constexpr u64 NOT_FINITE = ~0ull;
  const Draw draw = draws[blockIdx.x];
  await_previous_kernel();
  Search& search = searches[blockIdx.x];
  if (noisy && (draw.temperature == 0 || chosen[blockIdx.x] == NO_TOKEN)) return;
  const float top = search.top, least = logf(draw.min_p);
  const u32 floor = search.floor;

  // A score above the token's complement, so that a tie goes to the lower id.
  u64 best = 0;
  each_token(rows, draw, logits, [&](int token, float logit, bool allowed) {
    if (!(fabsf(logit) <= 3.4028235e38f)) best = NOT_FINITE;
    const float scaled = noisy ? (logit - top) / draw.temperature : 0.0f;
    if (!allowed || (noisy && (ordered(logit) < floor || scaled < least))) return;
    best = max(best, (u64)ordered(noisy ? scaled + gumbel(draw, token) : logit) << 32 | ~u32(token));
  });
#pragma unroll
  for (int step = WARP_SIZE / 2; step > 0; step /= 2) {
    best = max(best, (u64)shuffle_xor(u32(best >> 32), step) << 32 | shuffle_xor(u32(best), step));
  }
  if (lane_id() == 0) atomicMax(&search.best, best);

  if (!last_to_arrive(&search.arrivals, gridDim.y) || threadIdx.x > 0) return;
  best = atomicExch(&search.best, 0ull);
  const bool found = best != 0 && best != NOT_FINITE;
  chosen[blockIdx.x] = found ? ~u32(best) : NO_TOKEN;
  if (found) search.top = logits[blockIdx.x][~u32(best)];
  search.floor = 0;
}

// One of three levels of a radix search for the highest floor that keeps top_k tokens, or top_p of the mass.
KERNEL(THREADS) narrow(const Row* rows, const Draw* draws, Rows<float> logits, Search* searches, const u32* chosen,
                       int by_mass, int level) {
  // A mass has 40 bits, kept as two halves so that a block's sums fit the fast 32-bit atomics.
  constexpr int HALF = 20;
  __shared__ u32 low[BINS], high[BINS];
  __shared__ u64 of_thread[THREADS], of_warp[THREADS / WARP_SIZE];
  const Draw draw = draws[blockIdx.x];
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) low[bin] = high[bin] = 0;
  __syncthreads();
  await_previous_kernel();
  Search& search = searches[blockIdx.x];
  const bool filtered = by_mass ? draw.top_p < 1 : draw.top_k > 0;
  if (!filtered || draw.temperature == 0 || chosen[blockIdx.x] == NO_TOKEN) return;

  const int shift = level == 0 ? 21 : level == 1 ? 10 : 0;
  const u32 known = level == 0 ? 0 : level == 1 ? ~0u << 21 : ~0u << 10;
  const u32 prefix = search.prefix & known, floor = search.floor;
  const float top = search.top;
  u64 wanted = search.wanted;
  each_token(rows, draw, logits, [&](int, float logit, bool allowed) {
    const u32 key = ordered(logit), bin = (key & ~known) >> shift;
    if (!allowed || key < floor || (key & known) != prefix) return;
    const u64 amount = by_mass ? u64(expf((logit - top) / draw.temperature) * (1ull << 2 * HALF)) : 1;
    atomicAdd(&low[bin], u32(amount % (1 << HALF)));
    if (amount >> HALF) atomicAdd(&high[bin], u32(amount >> HALF));
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
    if (low[bin] | high[bin]) atomicAdd(&search.bins[bin], u64(low[bin] + (u64(high[bin]) << HALF)));
  }
  if (!last_to_arrive(&search.arrivals, gridDim.y)) return;

  // Each thread takes a run of bins, counting down from the highest.
  const int first_bin = BINS - 1 - threadIdx.x * EACH;
  u64 amounts[EACH], own = 0, above = 0, total = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) own += amounts[i] = atomicExch(&search.bins[first_bin - i], 0ull);
  of_thread[threadIdx.x] = own;
  __syncthreads();
  for (int lane = 0; lane < lane_id(); lane++) above += of_thread[warp_id() * WARP_SIZE + lane];
  if (lane_id() == WARP_SIZE - 1) of_warp[warp_id()] = above + own;
  __syncthreads();
  for (int warp = 0; warp < THREADS / WARP_SIZE; warp++) total += of_warp[warp], above += warp < warp_id() ? of_warp[warp] : 0;

  if (level == 0) wanted = min(total, by_mass ? max(1ull, u64(ceil(double(draw.top_p) * total))) : (u64)draw.top_k);
#pragma unroll
  for (int i = 0; i < EACH; above += amounts[i++]) {
    if (above >= wanted || above + amounts[i] < wanted) continue;
    search.prefix = prefix | u32(first_bin - i) << shift;
    search.wanted = wanted - above;
    if (level == 2) search.floor = search.prefix;
  }
}
