// Merges attention over separate ranges of keys, within a block and between blocks.
//
// The states and their merge are those of FlashInfer (https://arxiv.org/abs/2501.01005).
// Here there is no second kernel: blocks publish their states in global memory, and one collects them.
#ifndef SPLIT_KV_CUH
#define SPLIT_KV_CUH
#include "ptx.cuh"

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

// A state in global memory, which one block publishes and another waits for.
//
// Zero means that a word has not arrived. Each float is stored as its bits plus one, which is zero only for a
// NaN that arithmetic never makes. So the reader needs neither a flag nor a fence.
struct PublishedState {
    uint4 words;

    DEVICE static uint4 encode(AttentionState state) {
        const auto word = [](float x) { return __float_as_uint(x) + 1; };
        return {word(state.max), word(state.sum), word(state.output.x), word(state.output.y)};
    }

    DEVICE static AttentionState decode(uint4 words) {
        const auto value = [](u32 word) { return __uint_as_float(word - 1); };
        return {value(words.x), value(words.y), {value(words.z), value(words.w)}};
    }

    DEVICE static bool has_arrived(uint4 words) {
        return min(min(words.x, words.y), min(words.z, words.w)) != 0;
    }

    DEVICE void publish(AttentionState state) {
        __stcg(&words, encode(state));
    }

    DEVICE uint4 poll() const {
        uint4 seen;
        asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(seen.x), "=r"(seen.y), "=r"(seen.z), "=r"(seen.w)
                     : "l"(this)
                     : "memory");
        return seen;
    }

    DEVICE void clear() {
        words = {};
    }
};

// Waits for `count` states that lie `stride` apart, merges them into `own`, and clears them for reuse.
DEVICE AttentionState collect_states(AttentionState own, PublishedState* first, int stride, int count) {
    // Several are polled at once, so that their loads overlap.
    constexpr int BATCH = 8;
#pragma unroll 1
    for (; count > 0; count -= BATCH, first += BATCH * stride) {
        AttentionState states[1 + BATCH] = {own};
        bool all_arrived = false;
        while (!all_arrived) {
            uint4 seen[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                seen[i] = i < count ? first[i * stride].poll() : PublishedState::encode({});
            }
            all_arrived = true;
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                states[1 + i] = PublishedState::decode(seen[i]);
                all_arrived &= PublishedState::has_arrived(seen[i]);
            }
        }
        own = merge_states(states);
#pragma unroll
        for (int i = 0; i < BATCH && i < count; i++) {
            first[i * stride].clear();
        }
    }
    return own;
}
#endif
