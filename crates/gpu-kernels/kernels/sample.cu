// Draws a token from each row of logits, as `celer_core::Sampling` defines it, without sorting them.
//
// 1. `pick` finds the greatest logit, which is the answer for a greedy row.
// 2. For a row with a temperature, `narrow` finds the floor, which is the lowest logit that top-k, and then
//    top-p, keeps. It is a radix select over the logits' sort keys, with one launch for each digit:
//
//        bit 31          21 20           10 9             0
//          |    level 0    |    level 1    |    level 2    |
//
// 3. `pick` runs again over the logits that are left, with Gumbel noise added. The greatest of those is a
//    sample from their softmax.
//
// The grid is outputs, and runs of BINS tokens. Blocks combine their results with integer atomics only, so
// the order in which they finish doesn't matter.
//
// Top-p: https://arxiv.org/abs/1904.09751
// Min-p: https://arxiv.org/abs/2407.01082
// The Gumbel-max trick: https://arxiv.org/abs/2110.01515
//
// Defines: THREADS; DIGIT_BITS and LEVELS.
#include "step.cuh"

HOST_STRUCT(Draw);
HOST_STRUCT(Search);
HOST_STRUCT(Sampler);
HOST_STRUCT(PickArgs);
HOST_STRUCT(NarrowArgs);

constexpr int WORD_BITS = 32;
constexpr int BINS = 1 << DIGIT_BITS;
// The tokens, and the bins, that one thread takes.
constexpr int EACH = BINS / THREADS;
constexpr int WARPS = THREADS / WARP_SIZE;

DEVICE u64 join_words(u32 high, u32 low) {
    return ((u64)high << WORD_BITS) | low;
}

// A mask has a bit for each token, and allows none past its end.
DEVICE bool is_allowed(const Sampler& sampler, const Draw& draw, int token) {
    if (draw.mask_words < 0) return true;
    const u32* mask = sampler.step_table + draw.mask;
    return token / WORD_BITS < draw.mask_words && ((mask[token / WORD_BITS] >> (token % WORD_BITS)) & 1);
}

// Calls `visit(token, logit, allowed)` for this thread's share of a row.
template <class Visit>
DEVICE void each_token(const Sampler& sampler, const Draw& draw, Visit visit) {
    const int vocab = sampler.logits.width;
    const int first = blockIdx.y * BINS + threadIdx.x;
    // The loads come first and are behind no branch, so that they overlap.
    float logits[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        logits[i] = sampler.logits[blockIdx.x][min(first + i * THREADS, vocab - 1)];
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int token = first + i * THREADS;
        if (token >= vocab) break;
        visit(token, logits[i], is_allowed(sampler, draw, token));
    }
}

// A token's noise depends only on the draw's key and the token's id.
DEVICE float gumbel_noise(const Draw& draw, int token) {
    // The constants and shifts are SplitMix64's: https://prng.di.unimi.it/splitmix64.c
    // Its last step is left out, because that doesn't change the high bits.
    u64 z = join_words(draw.key[1], draw.key[0]) + (token + 1ull) * 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    // With this many bits the fraction is exact, and is never zero or one.
    constexpr int UNIFORM_BITS = 23;
    const float uniform = (u32(z >> (64 - UNIFORM_BITS)) + 0.5f) / (1 << UNIFORM_BITS);
    return -logf(-logf(uniform));
}

// A candidate is a score's sort key above the complement of its token. The greatest candidate has the best
// score, and a tie goes to the lower id.
DEVICE u64 candidate(float score, int token) {
    return join_words(sort_key(score), ~u32(token));
}
DEVICE u32 token_of(u64 candidate) {
    return ~u32(candidate);
}

constexpr u64 NO_CANDIDATE = 0;
// This beats every candidate, so that a row with an infinity or a NaN gets no token.
constexpr u64 NOT_FINITE = ~0ull;

DEVICE bool is_finite(float x) {
    constexpr float GREATEST_FLOAT = 3.4028235e38f;
    return fabsf(x) <= GREATEST_FLOAT;
}

DEVICE u64 best_in_warp(u64 best) {
#pragma unroll
    for (int step = WARP_SIZE / 2; step > 0; step /= 2) {
        const u32 high = shuffle_xor(u32(best >> WORD_BITS), step);
        const u32 low = shuffle_xor(u32(best), step);
        best = max(best, join_words(high, low));
    }
    return best;
}

KERNEL(THREADS) pick(PickArgs args) {
    const Sampler& sampler = args.sampler;
    const Draw draw = sampler.draws[blockIdx.x];
    await_previous_kernel();
    Search& search = sampler.searches[blockIdx.x];
    u32& chosen = sampler.chosen[blockIdx.x];
    if (args.noisy && (draw.temperature == 0 || chosen == NO_TOKEN)) return;
    const float max_logit = search.max_logit;
    const float log_min_p = logf(draw.min_p);
    const u32 floor = search.floor;

    u64 best = NO_CANDIDATE;
    each_token(sampler, draw, [&](int token, float logit, bool allowed) {
        if (!is_finite(logit)) best = NOT_FINITE;
        const float scaled = args.noisy ? (logit - max_logit) / draw.temperature : 0.0f;
        if (!allowed) return;
        if (args.noisy && (sort_key(logit) < floor || scaled < log_min_p)) return;
        best = max(best, candidate(args.noisy ? scaled + gumbel_noise(draw, token) : logit, token));
    });
    best = best_in_warp(best);
    if (lane_id() == 0) atomicMax(&search.best, best);

    if (!last_to_arrive(&search.arrivals, gridDim.y) || threadIdx.x > 0) return;
    best = atomicExch(&search.best, NO_CANDIDATE);
    const bool found = best != NO_CANDIDATE && best != NOT_FINITE;
    chosen = found ? token_of(best) : NO_TOKEN;
    if (found) search.max_logit = sampler.logits[blockIdx.x][token_of(best)];
    search.floor = 0;
}

// The bits of a sort key that one level of the radix select decides.
struct Digit {
    int shift;
    // The bits above it, which earlier levels have decided.
    u32 decided;

    DEVICE explicit Digit(int level) {
        shift = max(0, WORD_BITS - (level + 1) * DIGIT_BITS);
        decided = ~(~0u >> (level * DIGIT_BITS));
    }

    DEVICE u32 of(u32 key) const {
        return (key & ~decided) >> shift;
    }
};

// A block's count or mass of tokens for each value of a digit.
//
// A mass is a fixed-point number, in which the likeliest token has ONE. It is kept as two halves, so that a
// block's sums fit the fast 32-bit atomics.
struct Histogram {
    static constexpr int HALF_BITS = 20;
    static constexpr u64 ONE = 1ull << (2 * HALF_BITS);

    u32 low[BINS], high[BINS];

    DEVICE void clear() {
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
            high[bin] = 0;
            low[bin] = 0;
        }
    }

    DEVICE void add(u32 bin, u64 amount) {
        atomicAdd(&low[bin], u32(amount % (1 << HALF_BITS)));
        if (amount >> HALF_BITS) atomicAdd(&high[bin], u32(amount >> HALF_BITS));
    }

    // Adds it to the whole row's histogram.
    DEVICE void flush(u64* bins) const {
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
            if (low[bin] | high[bin]) atomicAdd(&bins[bin], u64(low[bin] + (u64(high[bin]) << HALF_BITS)));
        }
    }
};

struct PrefixSum {
    // The sum over the threads before this one.
    u64 before;
    u64 total;
};

DEVICE PrefixSum block_prefix_sum(u64 own) {
    __shared__ u64 thread_sums[THREADS], warp_sums[WARPS];
    PrefixSum sum = {0, 0};
    thread_sums[threadIdx.x] = own;
    __syncthreads();
    for (int lane = 0; lane < lane_id(); lane++) {
        sum.before += thread_sums[warp_id() * WARP_SIZE + lane];
    }
    if (lane_id() == WARP_SIZE - 1) warp_sums[warp_id()] = sum.before + own;
    __syncthreads();
    for (int warp = 0; warp < WARPS; warp++) {
        sum.total += warp_sums[warp];
        sum.before += warp < warp_id() ? warp_sums[warp] : 0;
    }
    return sum;
}

// How much of `total`, a count or a mass, the filter keeps.
DEVICE u64 amount_to_keep(const Draw& draw, bool by_mass, u64 total) {
    const u64 asked = by_mass ? max(1ull, u64(ceil(double(draw.top_p) * total))) : (u64)draw.top_k;
    return min(total, asked);
}

// One level of the search for the highest floor that keeps top_k tokens, or top_p of the mass.
KERNEL(THREADS) narrow(NarrowArgs args) {
    __shared__ Histogram histogram;
    const Sampler& sampler = args.sampler;
    const Draw draw = sampler.draws[blockIdx.x];
    histogram.clear();
    __syncthreads();
    await_previous_kernel();
    Search& search = sampler.searches[blockIdx.x];
    const bool filtered = args.by_mass ? draw.top_p < 1 : draw.top_k > 0;
    if (!filtered || draw.temperature == 0 || sampler.chosen[blockIdx.x] == NO_TOKEN) return;

    const Digit digit(args.level);
    const u32 prefix = search.prefix & digit.decided;
    const u32 floor = search.floor;
    const float max_logit = search.max_logit;
    u64 wanted = search.wanted;
    each_token(sampler, draw, [&](int, float logit, bool allowed) {
        const u32 key = sort_key(logit);
        if (!allowed || key < floor || (key & digit.decided) != prefix) return;
        const u64 amount =
            args.by_mass ? u64(expf((logit - max_logit) / draw.temperature) * Histogram::ONE) : 1;
        histogram.add(digit.of(key), amount);
    });
    __syncthreads();
    histogram.flush(search.bins);
    if (!last_to_arrive(&search.arrivals, gridDim.y)) return;

    // Each thread of the last block takes a run of bins, counting down from the highest, and leaves them
    // zero.
    const int first_bin = BINS - 1 - threadIdx.x * EACH;
    u64 amounts[EACH], own = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        amounts[i] = atomicExch(&search.bins[first_bin - i], 0ull);
        own += amounts[i];
    }
    const PrefixSum sum = block_prefix_sum(own);
    if (args.level == 0) wanted = amount_to_keep(draw, args.by_mass, sum.total);

    // The floor lies in the one bin where the running sum reaches what is wanted.
    u64 above = sum.before;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (above < wanted && above + amounts[i] >= wanted) {
            search.prefix = prefix | (u32(first_bin - i) << digit.shift);
            search.wanted = wanted - above;
            if (args.level == LEVELS - 1) search.floor = search.prefix;
        }
        above += amounts[i];
    }
}
