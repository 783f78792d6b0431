// Merges attention over separate ranges of keys, within a block and between blocks.
//
// The states and their merge are those of FlashInfer (https://arxiv.org/abs/2501.01005).
// Here there is no second kernel: blocks publish their states in global memory, and others collect them.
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

// A thread waits for this many states at once. Each further batch costs another trip to the L2 cache.
constexpr int STATES_PER_POLL = 8;

// Waits for the states in `count` mailboxes that lie `stride` apart, and merges them into `own`.
DEVICE AttentionState collect_states(AttentionState own, Mailbox* first, int stride, int count) {
#pragma unroll 1
    for (; count > 0; count -= STATES_PER_POLL, first += STATES_PER_POLL * stride) {
        float4 received[STATES_PER_POLL];
        receive(first, stride, count, to_floats({}), received);
        AttentionState states[1 + STATES_PER_POLL] = {own};
#pragma unroll
        for (int i = 0; i < STATES_PER_POLL; i++) {
            states[1 + i] = {received[i].x, received[i].y, {received[i].z, received[i].w}};
        }
        own = merge_states(states);
    }
    return own;
}

// Merges the states of `lanes` neighbouring lanes, which is a power of two. The first of them gets the
// result.
DEVICE AttentionState merge_across_lanes(AttentionState own, int lanes) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
        const auto other = [&](float x) { return shuffle_xor(x, distance); };
        const AttentionState both[] = {
            own, {other(own.max), other(own.sum), {other(own.output.x), other(own.output.y)}}};
        own = merge_states(both);
    }
    return own;
}
#endif
