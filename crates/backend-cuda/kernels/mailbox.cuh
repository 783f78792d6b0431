// Passes results from one running block to another through global memory.
#ifndef MAILBOX_CUH
#define MAILBOX_CUH
#include "ptx.cuh"

// Four floats that one block publishes and another waits for. The reader clears it for its next use.
//
// Zero means that a word has not arrived. Each float is stored as its bits plus one, which is zero only for a
// NaN that arithmetic never makes. So the reader needs neither a flag nor a fence.
struct Mailbox {
    uint4 words;

    DEVICE static uint4 encode(float4 values) {
        const auto word = [](float x) { return __float_as_uint(x) + 1; };
        return {word(values.x), word(values.y), word(values.z), word(values.w)};
    }

    DEVICE static float4 decode(uint4 words) {
        const auto value = [](u32 word) { return __uint_as_float(word - 1); };
        return {value(words.x), value(words.y), value(words.z), value(words.w)};
    }

    DEVICE static bool has_arrived(uint4 words) {
        return min(min(words.x, words.y), min(words.z, words.w)) != 0;
    }

    DEVICE void publish(float4 values) {
        __stcg(&words, encode(values));
    }

    DEVICE void clear() {
        words = {};
    }
};

// Waits for the first `count` of N mailboxes that lie `stride` apart, and empties them into `values`. The
// rest of `values` become `absent`. All are polled at once, so that their loads overlap.
template <int N>
DEVICE void receive(Mailbox* first, int stride, int count, float4 absent, float4 (&values)[N]) {
    bool all_arrived = false;
    while (!all_arrived) {
        uint4 seen[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            seen[i] = i < count ? poll(first + i * stride) : Mailbox::encode(absent);
        }
        all_arrived = true;
#pragma unroll
        for (int i = 0; i < N; i++) {
            values[i] = Mailbox::decode(seen[i]);
            all_arrived &= Mailbox::has_arrived(seen[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < N && i < count; i++) {
        first[i * stride].clear();
    }
}
#endif
