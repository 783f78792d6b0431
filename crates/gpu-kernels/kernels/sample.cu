// Draws a token from each row of logits, as `celer_core::Sampling` defines it, without sorting them. A block
// takes one output, and starts from the notes that summarize.cu made. See sample.cuh.
//
// Each filter keeps the tokens at or above a floor, which is the sort key of a logit.
//
// - Top-k's floor comes from a radix select, and min-p's from the greatest logit.
// - Top-p's is never found. The block draws without it, and then adds up the mass of the tokens that are
//   likelier than the winner. If that is too much, the winner is outside the nucleus, and so is every token
//   that is no likelier. So the floor rises past it, and the block draws again with the same noise. That
//   takes 1 + ln(1 / top_p) rounds on average.
//
// Top-p: https://arxiv.org/abs/1904.09751
// Min-p: https://arxiv.org/abs/2407.01082
// The Gumbel-max trick: https://arxiv.org/abs/2110.01515
//
// Defines: THREADS.
#include "sample.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
static_assert(WARPS <= WARP_SIZE, "one warp must be able to hold a value from each");

// This is below the key of every logit, but above that of a group whose tokens are all banned.
constexpr u32 NO_FLOOR = 1;

// Cooperation within the block. Every thread must make each call, and gets the same result.

DEVICE u64 best_in_block(u64 best) {
    __shared__ u64 warp_bests[WARPS];
    best = best_in_warp(best);
    // Other warps may still be reading the results of an earlier call.
    __syncthreads();
    if (lane_id() == 0) warp_bests[warp_id()] = best;
    __syncthreads();
    return best_in_warp(warp_bests[lane_id() % WARPS]);
}

// The sum over the threads before this one, which is the only result here that differs between threads.
DEVICE u32 sum_before_in_block(u32 own) {
    __shared__ u32 warp_sums[WARPS];
    u32 before = 0, sum = own;
#pragma unroll
    for (int step = 1; step < WARP_SIZE; step *= 2) {
        const u32 other_half = shuffle_xor(sum, step);
        if (lane_id() & step) before += other_half;
        sum += other_half;
    }
    if (lane_id() == 0) warp_sums[warp_id()] = sum;
    __syncthreads();
    for (int warp = 0; warp < warp_id(); warp++) {
        before += warp_sums[warp];
    }
    return before;
}

// The `k`th greatest of the keys that `each_key(visit)` visits, or NO_FLOOR if there are fewer. It is a radix
// select, which decides one digit of the answer in each pass over the keys, from the highest down.
template <class EachKey>
DEVICE u32 kth_greatest(u32 k, EachKey each_key) {
    constexpr int DIGIT_BITS = 8, BINS = 1 << DIGIT_BITS;
    static_assert(BINS <= THREADS, "each bin needs a thread");
    __shared__ u32 counts[BINS];
    // The digits that are decided, and the answer's rank among the keys that start with them.
    __shared__ u32 prefix, rank;
    // Threads take the bins from the highest down.
    const int bin = BINS - 1 - int(threadIdx.x);
    __syncthreads();
    if (bin >= 0) counts[bin] = 0;
    if (threadIdx.x == 0) {
        prefix = 0;
        rank = k;
    }
    __syncthreads();

#pragma unroll 1
    for (int shift = WORD_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        const u32 decided = prefix, wanted = rank;
        each_key([&](u32 key) {
            const u32 digit = (key ^ decided) >> shift;
            if (digit < BINS) atomicAdd(&counts[digit], 1u);
        });
        __syncthreads();
        const u32 count = bin >= 0 ? counts[bin] : 0;
        const u32 above = sum_before_in_block(count);
        if (above < wanted && wanted <= above + count) {
            prefix = decided | (u32(bin) << shift);
            rank = wanted - above;
        }
        if (bin >= 0) counts[bin] = 0;
        __syncthreads();
    }
    return max(u32(prefix), NO_FLOOR);
}

// Passes over a row.

// Calls `visit(group)` for this thread's share of the groups' notes.
template <class Visit>
DEVICE void each_group(const DrawRow& row, Visit visit) {
    for (int index = threadIdx.x; index < row.group_count; index += THREADS) {
        visit(row.groups[index]);
    }
}

// Calls `visit(token, logit)` for this thread's share of the tokens at or above `floor`. It skips any group
// whose luckiest candidate is below `rival`.
template <class Visit>
DEVICE void each_token(const DrawRow& row, u32 floor, u64 rival, Visit visit) {
    for (int index = warp_id(); index < row.group_count; index += WARPS) {
        const Group& group = row.groups[index];
        if (key_of(group.likeliest) < floor || group.luckiest < rival) continue;
        row.adjusted(row.read_raw(index), group.adjustments).each([&](int token, float logit) {
            if (sort_key(logit) >= floor) visit(token, logit);
        });
    }
}

DEVICE float logit_of(const DrawRow& row, int token) {
    return row.adjusted(token, row.logits[token], row.groups[token / GROUP_TOKENS].adjustments);
}

// The draw.

DEVICE u32 top_k_floor(const DrawRow& row) {
    const u32 k = row.draw.top_k;
    if (k == 0) return NO_FLOOR;
    // If k groups reach some logit then k tokens do, so the other groups need not be read.
    const u32 bound = kth_greatest(
        k, [&](auto visit) { each_group(row, [&](const Group& group) { visit(key_of(group.likeliest)); }); });
    return kth_greatest(k, [&](auto visit) {
        each_token(row, bound, NO_CANDIDATE, [&](int, float logit) { visit(sort_key(logit)); });
    });
}

// The mass of the tokens at or above `floor`, in which a token whose logit is `top` counts as one.
DEVICE float mass_from(const DrawRow& row, u32 floor, float top) {
    const float temperature = row.draw.temperature;
    float mass = 0;
    if (floor == NO_FLOOR && row.draw.top_k == 0) {
        each_group(row, [&](const Group& group) {
            if (group.likeliest == NO_CANDIDATE) return;
            mass += group.mass * mass_of(score_of(group.likeliest), top, temperature);
        });
    } else {
        each_token(row, floor, NO_CANDIDATE,
                   [&](int, float logit) { mass += mass_of(logit, top, temperature); });
    }
    return block_reduce_sum(mass);
}

// A sample from the softmax of the tokens at or above `floor`, of which there must be one.
DEVICE int luckiest_from(const DrawRow& row, u32 floor) {
    u64 best = NO_CANDIDATE;
    each_group(row, [&](const Group& group) {
        if (group.luckiest == UNKNOWN || group.luckiest == NO_CANDIDATE) return;
        if (sort_key(logit_of(row, token_of(group.luckiest))) >= floor) best = max(best, group.luckiest);
    });
    // A group whose luckiest token is below the floor may have another that beats those.
    best = best_in_block(best);
    each_token(row, floor, best + 1,
               [&](int token, float logit) { best = max(best, row.noisy_candidate(token, logit)); });
    return token_of(best_in_block(best));
}

DEVICE int draw_token(const DrawRow& row, u64 likeliest) {
    const Draw& draw = row.draw;
    const float top = score_of(likeliest);
    // The temperature is zero, or as good as zero.
    if (!is_finite(top / draw.temperature)) return token_of(likeliest);

    u32 floor = top_k_floor(row);
    const float nucleus = draw.top_p < 1 ? draw.top_p * mass_from(row, floor, top) : 0.0f;
    floor = max(floor, sort_key(fminf(top + draw.temperature * logf(draw.min_p), top)));
    while (true) {
        const int winner = luckiest_from(row, floor);
        if (!(draw.top_p < 1)) return winner;
        floor = sort_key(logit_of(row, winner)) + 1;
        if (floor > key_of(likeliest) || mass_from(row, floor, top) < nucleus) return winner;
    }
}

// Log-probabilities, which are of the model's own logits.

// The best of the raw candidates that are below `previous`.
DEVICE u64 next_likeliest(const DrawRow& row, u64 previous) {
    u64 best = NO_CANDIDATE;
    const auto consider = [&](u64 rival) { best = rival < previous ? max(best, rival) : best; };
    for (int index = warp_id(); index < row.group_count; index += WARPS) {
        const u64 likeliest = row.groups[index].raw_likeliest;
        consider(likeliest);
        if (likeliest < previous) continue;
        row.read_raw(index).each([&](int token, float logit) { consider(candidate(logit, token)); });
    }
    return best_in_block(best);
}

// The token's place among the raw candidates, from one.
DEVICE u32 rank_of(const DrawRow& row, int token) {
    const u64 own = candidate(row.logits[token], token);
    // No vocabulary is too large to be counted exactly in a float.
    float likelier = 0;
    for (int index = warp_id(); index < row.group_count; index += WARPS) {
        if (row.groups[index].raw_likeliest <= own) continue;
        row.read_raw(index).each([&](int rival, float logit) { likelier += candidate(logit, rival) > own; });
    }
    return 1 + u32(block_reduce_sum(likelier));
}

DEVICE void report_logprobs(const DrawRow& row, int token, DrawLogprobs& report) {
    u64 ranked = next_likeliest(row, NOT_FINITE);
    const float top = score_of(ranked);
    float mass = 0;
    each_group(row, [&](const Group& group) {
        mass += group.raw_mass * mass_of(score_of(group.raw_likeliest), top, 1.0f);
    });
    const float log_mass = logf(block_reduce_sum(mass));
    const u32 own_rank = rank_of(row, token);
    if (threadIdx.x == 0) {
        report.chosen = (row.logits[token] - top) - log_mass;
        report.rank = own_rank;
    }

    for (int rank = 0; rank < row.draw.top_logprobs; rank++) {
        if (rank > 0) ranked = next_likeliest(row, ranked);
        if (threadIdx.x > 0) continue;
        report.top_tokens[rank] = token_of(ranked);
        report.top_logprobs[rank] = (score_of(ranked) - top) - log_mass;
    }
}

KERNEL(THREADS) sample(SampleArgs args) {
    const DrawRow row(args);
    await_previous_kernel();
    u64 likeliest = NO_CANDIDATE;
    each_group(row, [&](const Group& group) { likeliest = max(likeliest, group.likeliest); });
    likeliest = best_in_block(likeliest);

    const bool has_token = likeliest != NO_CANDIDATE && likeliest != NOT_FINITE;
    const u32 token = has_token ? draw_token(row, likeliest) : NO_TOKEN;
    if (threadIdx.x == 0) args.chosen[row.draw.place] = token;
    if (has_token && row.draw.top_logprobs != ABSENT) report_logprobs(row, token, args.logprobs[blockIdx.x]);
}
