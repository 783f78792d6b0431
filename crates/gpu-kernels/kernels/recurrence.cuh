// What the kernels share that take a recurrence through a span one token after another.
//
// The rows of a head's state are independent, so a warp keeps WARP_CHANNELS of them in registers through a
// whole span, with every 32nd element of each in one lane. The grid is spans, and runs of channels.
//
// Defines: HEAD_CHANNELS and STATE_WIDTH, the rows and columns of a head's state; WARPS and WARP_CHANNELS.
#ifndef RECURRENCE_CUH
#define RECURRENCE_CUH
#include "step.cuh"

constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int HEAD_WARPS = ceil_div(HEAD_CHANNELS, WARP_CHANNELS);
// The elements that one lane holds of a row of the state, or of a vector that is as wide.
constexpr int EACH = ceil_div(STATE_WIDTH, WARP_SIZE);

// Where this lane's element `i` lies in one of those.
DEVICE int element(int i) {
    return i * WARP_SIZE + lane_id();
}

template <class T>
DEVICE void load_vector(float (&to)[EACH], const T* from) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        to[i] = element(i) < STATE_WIDTH ? widen(from[element(i)]) : 0.0f;
    }
}

DEVICE float dot(const float (&a)[EACH], const float (&b)[EACH]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        sum = fmaf(a[i], b[i], sum);
    }
    return warp_reduce_sum(sum);
}

// The channels that this warp takes.
struct WarpChannels {
    // Their head, and the first of them within it.
    int head, first;

    DEVICE WarpChannels() {
        const int warp = blockIdx.y * WARPS + warp_id();
        head = warp / HEAD_WARPS;
        first = warp % HEAD_WARPS * WARP_CHANNELS;
    }

    DEVICE bool has(int c) const {
        return first + c < HEAD_CHANNELS;
    }

    // Loads each channel's element from a whole row.
    template <class T>
    DEVICE void load(float (&to)[WARP_CHANNELS], const T* row) const {
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
            to[c] = widen(row[head * HEAD_CHANNELS + min(first + c, HEAD_CHANNELS - 1)]);
        }
    }

    // Stores each channel's element in a whole row. Every lane has them all, and the first few store one
    // each.
    template <class T>
    DEVICE void store(T* row, const float (&results)[WARP_CHANNELS]) const {
        const int own = lane_id();
        float result = 0;
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
            if (c == own) result = results[c];
        }
        if (own < WARP_CHANNELS && has(own)) assign(row[head * HEAD_CHANNELS + first + own], result);
    }
};

// This warp's rows of a head's state.
struct WarpState {
    WarpChannels channels;
    float* stored;
    float at[WARP_CHANNELS][EACH];

    // A sequence starts with a state of zeros.
    DEVICE WarpState(WarpChannels channels, float* head_state, int position)
        : channels(channels), stored(head_state + channels.first * STATE_WIDTH) {
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                at[c][i] = position > 0 && exists(c, i) ? stored[c * STATE_WIDTH + element(i)] : 0.0f;
            }
        }
    }

    // Decays one channel's row, and adds `value` times `key` to it.
    DEVICE void update(int c, float decay, float value, const float (&key)[EACH]) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            at[c][i] = fmaf(key[i], value, decay * at[c][i]);
        }
    }

    // Stores the rows this many elements after the place that they came from.
    DEVICE void store(long long distance) const {
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                if (exists(c, i)) stored[distance + c * STATE_WIDTH + element(i)] = at[c][i];
            }
        }
    }

private:
    DEVICE bool exists(int c, int i) const {
        return channels.has(c) && element(i) < STATE_WIDTH;
    }
};

// Calls `use(row, load(row))` for a span's rows in order, and stores the state wherever the span leaves it.
// Each row is loaded while the one before it is used. A slot has a row of state for each of `channels`.
template <class Load, class Use>
DEVICE void for_each_token(int first_row, const SpanSlots& slots, const WarpState& state, int channels,
                           Load load, Use use) {
    auto next = load(first_row);
    int next_slot = 0;
    for (int row = first_row; row <= slots.last_row; row++) {
        const auto token = next;
        const int slot = next_slot;
        if (row < slots.last_row) {
            next = load(row + 1);
            next_slot = slots.offset(row + 1);
        }
        use(row, token);
        if (slots.stores_after(row)) state.store((long long)slot * channels * STATE_WIDTH);
    }
}
#endif
