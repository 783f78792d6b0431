// Merges attention over separate ranges of keys, within a block and between blocks.
//
// The states and their merge are those of FlashInfer (https://arxiv.org/abs/2501.01005).
// Here there is no second kernel: blocks publish their states in global memory, and one collects them.
#ifndef SPLIT_KV_CUH
#define SPLIT_KV_CUH
#include "mailbox.cuh"

// Two dims of one query's attention over some keys. The default state is that of no keys.
struct AttentionState {
    // The greatest score, in base 2. The other fields are relative to it.
    float max = NO_SCORE;
    float sum = 0;
    // Not yet divided by `sum`.
    float2 output = {};
};

template <int N>
DEVICE AttentionState merge_states(const AttentionState (&states)[N]) {
    AttentionState merged;
#pragma unroll
    for (int i = 0; i < N; i++) {
        merged.max = fmaxf(merged.max, states[i].max);
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
        const float weight = fast_exp2(states[i].max - merged.max);
        merged.sum = fmaf(weight, states[i].sum, merged.sum);
        merged.output.x = fmaf(weight, states[i].output.x, merged.output.x);
        merged.output.y = fmaf(weight, states[i].output.y, merged.output.y);
    }
    return merged;
}

DEVICE float4 to_floats(AttentionState state) {
    return {state.max, state.sum, state.output.x, state.output.y};
}

// Waits for the states in `count` mailboxes that lie `stride` apart, and merges them into `own`.
DEVICE AttentionState collect_states(AttentionState own, Mailbox* first, int stride, int count) {
    constexpr int BATCH = 8;
#pragma unroll 1
    for (; count > 0; count -= BATCH, first += BATCH * stride) {
        float4 received[BATCH];
        receive(first, stride, count, to_floats({}), received);
        AttentionState states[1 + BATCH] = {own};
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            states[1 + i] = {received[i].x, received[i].y, {received[i].z, received[i].w}};
        }
        own = merge_states(states);
    }
    return own;
}
#endif
