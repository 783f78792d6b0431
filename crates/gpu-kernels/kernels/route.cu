// The router of a mixture of experts: chooses each row's top-k experts, and gives each its share of the
// result.
//
// A block takes a row. Every expert counts those that beat it. That gives its rank without a sort, and the
// ranks are distinct whatever the scores are.
//
// The bias and the groups are those of DeepSeek-V3: https://arxiv.org/abs/2412.19437
//
// Defines: X, the logits' type; EXPERTS; SOFTMAX, or else the scores are sigmoids; MAX_THREADS;
// SHARED_BYTES, the dynamic shared memory that the launch has.
#include "common.cuh"

HOST_STRUCT(RouteArgs);

struct RouterMemory {
    float scores[EXPERTS];
    // The scores with their biases, which affect the choice but not the shares.
    float biased[EXPERTS];
    union {
        float logits[EXPERTS];
        // The scores of the chosen experts, best first.
        float chosen[EXPERTS];
    };
    // The sort key of each biased score, or zero for an expert whose group was dropped.
    u32 keys[EXPERTS];
    u32 group_keys[EXPERTS];
};
static_assert(sizeof(RouterMemory) == SHARED_BYTES);

// How many of `keys` come before the one at `index`. A tie goes to the lower index.
DEVICE int rank_of(const u32* keys, int count, int index) {
    const u32 key = keys[index];
    int rank = 0;
#pragma unroll 32
    for (int other = 0; other < count; other++) {
        rank += other < index ? keys[other] >= key : keys[other] > key;
    }
    return rank;
}

// Fills in the scores and their keys from the logits.
DEVICE void score_experts(RouterMemory& memory, const float* bias) {
    // Each warp finds the softmax's terms for itself, which is cheaper than a barrier.
    float max_logit = NO_SCORE, total = 0;
    if (SOFTMAX) {
        for (int e = lane_id(); e < EXPERTS; e += WARP_SIZE) {
            max_logit = fmaxf(max_logit, memory.logits[e]);
        }
        max_logit = warp_reduce_max(max_logit);
        for (int e = lane_id(); e < EXPERTS; e += WARP_SIZE) {
            total += expf(memory.logits[e] - max_logit);
        }
        total = warp_reduce_sum(total);
    }
    for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
        const float logit = memory.logits[e];
        memory.scores[e] = SOFTMAX ? expf(logit - max_logit) / total : sigmoid(logit);
        memory.biased[e] = bias ? memory.scores[e] + bias[e] : memory.scores[e];
        memory.keys[e] = sort_key(memory.biased[e]);
    }
}

// Rules out the experts of all but the best `kept` groups. A group's score is the sum of its best two.
DEVICE void drop_groups(RouterMemory& memory, int groups, int kept) {
    const int group_size = EXPERTS / groups;
    for (int group = threadIdx.x; group < groups; group += blockDim.x) {
        float best = NO_SCORE, second = NO_SCORE;
        for (int e = group * group_size; e < (group + 1) * group_size; e++) {
            second = fmaxf(second, fminf(best, memory.biased[e]));
            best = fmaxf(best, memory.biased[e]);
        }
        memory.group_keys[group] = sort_key(best + second);
    }
    __syncthreads();
    for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
        if (rank_of(memory.group_keys, groups, e / group_size) >= kept) memory.keys[e] = 0;
    }
}

KERNEL(MAX_THREADS) route(RouteArgs args) {
    // This keeps scores that are all zero from being divided by zero.
    constexpr float EPSILON = 1e-20f;
    DYNAMIC_SHARED(shared);
    RouterMemory& memory = *(RouterMemory*)shared;
    await_previous_kernel();
    const int row = blockIdx.x;
    const int top_k = args.ids.width;

    for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
        memory.logits[e] = widen(args.logits[row][e]);
    }
    __syncthreads();
    score_experts(memory, args.bias);
    __syncthreads();
    if (args.kept_groups < args.groups) {
        drop_groups(memory, args.groups, args.kept_groups);
        __syncthreads();
    }

    for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
        const int rank = rank_of(memory.keys, EXPERTS, e);
        if (rank < top_k) {
            args.ids[row][rank] = e;
            memory.chosen[rank] = memory.scores[e];
        }
    }
    __syncthreads();

    for (int rank = threadIdx.x; rank < top_k; rank += blockDim.x) {
        float sum = 0;
        for (int i = 0; i < top_k; i++) {
            sum += memory.chosen[i];
        }
        const float share = args.normalize ? memory.chosen[rank] / (sum + EPSILON) : memory.chosen[rank];
        args.shares[row][rank] = share * args.scale;
    }
}
