// The router of a mixture of experts: chooses each row's top-k experts, and gives each its share of the
// result. A warp takes a row, and keeps it in registers.
//
// The bias and the groups are those of DeepSeek-V3: https://arxiv.org/abs/2412.19437
//
// Defines: X, the logits' type; EXPERTS; TOP_K; EXPERT_GROUPS and KEPT_GROUPS, which are 1 if there are no
// groups; SCORING; EXPERT_SCALES, if each expert has a scale; MAX_THREADS.
#include "common.cuh"

HOST_STRUCT(RouteArgs);

enum ScoreFunction { SOFTMAX_SCORES, SIGMOID_SCORES, SQRT_SOFTPLUS_SCORES };
constexpr bool SOFTMAX = SCORING == SOFTMAX_SCORES;

// The experts that a lane holds.
constexpr int EACH = ceil_div(EXPERTS, WARP_SIZE);

// Which expert, or which group, is this lane's `i`.
DEVICE u32 index_of(int i) {
    return i * WARP_SIZE + lane_id();
}

// The sort keys of those that are to be chosen from. The lowest keys have meanings of their own, so no one is
// chosen twice, whatever the scores are.
struct Candidates {
    enum LowKey : u32 { ABSENT, DROPPED, LOWEST_SCORE };
    u32 keys[EACH] = {};

    struct Choice {
        u32 index, key;
    };

    DEVICE void add(int i, float score) {
        keys[i] = max(sort_key(score), (u32)LOWEST_SCORE);
    }

    // Takes out the best one. A tie goes to the lower index.
    DEVICE Choice take_best() {
        u32 best = ABSENT;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            best = max(best, keys[i]);
        }
        best = warp_reduce_max(best);

        // The lowest index has the highest complement.
        u32 complement = 0;
#pragma unroll
        for (int i = EACH - 1; i >= 0; i--) {
            if (keys[i] == best) complement = ~index_of(i);
        }
        const u32 index = ~warp_reduce_max(complement);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (index_of(i) == index) keys[i] = ABSENT;
        }
        return {index, best};
    }
};

// Turns the logits into scores.
DEVICE void score_experts(float (&values)[EACH]) {
    float max_logit = NO_SCORE, total = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        max_logit = fmaxf(max_logit, values[i]);
    }
    if (SOFTMAX) max_logit = warp_reduce_max(max_logit);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (SOFTMAX) values[i] = expf(values[i] - max_logit);
        if (SCORING == SIGMOID_SCORES) values[i] = sigmoid(values[i]);
        if (SCORING == SQRT_SOFTPLUS_SCORES) values[i] = sqrtf(softplus(values[i]));
        total += index_of(i) < EXPERTS ? values[i] : 0.0f;
    }
    if (!SOFTMAX) return;
    const float inverse_total = 1.0f / warp_reduce_sum(total);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        values[i] *= inverse_total;
    }
}

// Rules out the experts of all but the best KEPT_GROUPS groups. A group's score is the sum of its best two.
DEVICE void drop_groups(Candidates& experts) {
    const auto group_of = [](int i) { return index_of(i) / (EXPERTS / EXPERT_GROUPS); };
    Candidates groups;
#pragma unroll 1
    for (u32 group = 0; group < EXPERT_GROUPS; group++) {
        Candidates members;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (group_of(i) == group) members.keys[i] = experts.keys[i];
        }
        const float best = sorted_value(members.take_best().key);
        const float second = sorted_value(members.take_best().key);
#pragma unroll
        for (int i = 0; i < ceil_div(EXPERT_GROUPS, WARP_SIZE); i++) {
            if (index_of(i) == group) groups.add(i, best + second);
        }
    }

    bool is_kept[EACH] = {};
#pragma unroll 1
    for (int kept = 0; kept < KEPT_GROUPS; kept++) {
        const u32 group = groups.take_best().index;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            is_kept[i] |= group_of(i) == group;
        }
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (!is_kept[i] && index_of(i) < EXPERTS) experts.keys[i] = Candidates::DROPPED;
    }
}

// Gives each of this lane's experts its place among the chosen, best first, or else TOP_K.
DEVICE void choose(Candidates& experts, int (&ranks)[EACH]) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        ranks[i] = TOP_K;
    }
#pragma unroll 1
    for (int rank = 0; rank < TOP_K; rank++) {
        const u32 expert = experts.take_best().index;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (index_of(i) == expert) ranks[i] = rank;
        }
    }
}

DEVICE void store_chosen(const RouteArgs& args, int row, const float (&scores)[EACH],
                         const float (&expert_scales)[EACH], const int (&ranks)[EACH]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (ranks[i] < TOP_K) args.ids[row][ranks[i]] = index_of(i);
        sum += ranks[i] < TOP_K ? scores[i] : 0.0f;
    }
    sum = warp_reduce_sum(sum);
    const float factor = args.normalize ? args.scale / (sum + args.epsilon) : args.scale;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (ranks[i] < TOP_K) args.shares[row][ranks[i]] = scores[i] * factor * expert_scales[i];
    }
}

KERNEL(MAX_THREADS) route(RouteArgs args) {
    const int row = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_id();
    if (row >= args.rows) return await_previous_kernel();

    // Lanes past the end read the last expert, so that no load is behind a branch and all of them overlap.
    const auto expert_of = [](int i) { return min(index_of(i), u32(EXPERTS - 1)); };
    float scores[EACH], biases[EACH], expert_scales[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        biases[i] = args.bias ? args.bias[expert_of(i)] : 0.0f;
        expert_scales[i] = EXPERT_SCALES ? args.expert_scales[expert_of(i)] : 1.0f;
    }
    await_previous_kernel();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        scores[i] = widen(args.logits[row][expert_of(i)]);
    }
    score_experts(scores);

    // The biases affect the choice, but not the shares.
    Candidates experts;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (index_of(i) < EXPERTS) experts.add(i, scores[i] + biases[i]);
    }
    if (KEPT_GROUPS < EXPERT_GROUPS) drop_groups(experts);

    int ranks[EACH];
    choose(experts, ranks);
    store_chosen(args, row, scores, expert_scales, ranks);
}
