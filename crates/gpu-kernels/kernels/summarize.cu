// The first kernel of sampling, and the only one that reads every logit. It fills in a `Group` for each group
// of tokens. See sample.cuh.
//
// The grid is outputs, and runs of one group for each warp.
//
// Defines: THREADS.
#include "sample.cuh"

DEVICE u64 likeliest_in_group(const LaneLogits& lane) {
    u64 best = NO_CANDIDATE;
    lane.each([&](int token, float logit) { best = max(best, candidate(logit, token)); });
    return best_in_warp(best);
}

DEVICE u64 luckiest_in_group(const DrawRow& row, const LaneLogits& lane) {
    u64 best = NO_CANDIDATE;
    lane.each([&](int token, float logit) { best = max(best, row.noisy_candidate(token, logit)); });
    return best_in_warp(best);
}

DEVICE float mass_of_group(const LaneLogits& lane, u64 likeliest, float temperature) {
    float mass = 0;
    lane.each([&](int, float logit) { mass += mass_of(logit, score_of(likeliest), temperature); });
    return warp_reduce_sum(mass);
}

DEVICE bool is_group_finite(const LaneLogits& raw, int vocab) {
    float faults = 0;
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; i++) {
        if (raw.first_token + i * WARP_SIZE < vocab && !is_finite(raw.logits[i])) faults++;
    }
    return warp_reduce_sum(faults) == 0;
}

KERNEL(THREADS) summarize(SampleArgs args) {
    const DrawRow row(args);
    const Draw& draw = row.draw;
    const int index = blockIdx.y * (THREADS / WARP_SIZE) + warp_id();
    const int first_token = index * GROUP_TOKENS;

    Group group = {};
    GroupAdjustments& listed = group.adjustments;
    listed.first = row.find_adjustment(first_token, 0, draw.adjustment_count);
    const int latest_end = min(listed.first + GROUP_TOKENS, draw.adjustment_count);
    listed.end = row.find_adjustment(first_token + GROUP_TOKENS, listed.first, latest_end);
    await_previous_kernel();
    const LaneLogits raw = row.read_raw(index);
    // The next kernel overwrites the tokens of the step before, so it finds this one in the group.
    const u32 pending = draw.pending == ABSENT ? NO_TOKEN : args.chosen[draw.pending];
    listed.pending_token = pending / GROUP_TOKENS == u32(index) ? pending : NO_TOKEN;

    const LaneLogits lane = row.adjusted(raw, listed);
    group.likeliest = likeliest_in_group(lane);
    if (draw.temperature > 0) {
        // With top-k the luckiest of a group is hardly ever kept, so the noise is left for the few that are.
        group.luckiest = draw.top_k > 0 ? UNKNOWN : luckiest_in_group(row, lane);
        if (draw.top_p < 1 && draw.top_k == 0)
            group.mass = mass_of_group(lane, group.likeliest, draw.temperature);
    }
    if (draw.top_logprobs != ABSENT) {
        group.raw_likeliest = likeliest_in_group(raw);
        group.raw_mass = mass_of_group(raw, group.raw_likeliest, 1.0f);
    }
    if (!is_group_finite(raw, row.vocab)) group.likeliest = NOT_FINITE;
    if (lane_id() == 0 && index < row.group_count) row.groups[index] = group;
}
