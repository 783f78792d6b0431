// A row of logits as a draw sees it, for the two kernels that sample.
//
// A row is cut into groups of GROUP_TOKENS neighbouring tokens, and a warp reads one group at a time:
//
//   token   0       1       ...  31       32      ...  255      256
//         | lane 0, lane 1, ...  lane 31, lane 0, ...  lane 31 | lane 0, ...
//           group 0                                              group 1
//
// summarize.cu reads every group once, and notes its best tokens. From those notes sample.cu can tell which
// few groups it has to read again. The mask, the biases and the penalties apply as a group is read, so the
// logits in memory stay the model's own.
//
// Defines: GROUP_TOKENS; ABSENT.
#ifndef SAMPLE_CUH
#define SAMPLE_CUH
#include "step.cuh"

HOST_STRUCT(Draw);
HOST_STRUCT(Adjustment);
HOST_STRUCT(DrawLogprobs);
HOST_STRUCT(GroupAdjustments);
HOST_STRUCT(Group);
HOST_STRUCT(SampleArgs);

constexpr int WORD_BITS = 32;
constexpr int LANE_TOKENS = GROUP_TOKENS / WARP_SIZE;
constexpr float GREATEST_FLOAT = 3.4028235e38f;

// Minus infinity, the logit of a token that can't be drawn.
DEVICE float banned() {
    return __uint_as_float(0xff800000u);
}

DEVICE bool is_finite(float x) {
    return fabsf(x) <= GREATEST_FLOAT;
}

DEVICE float clamp_to_finite(float x) {
    return fminf(fmaxf(x, -GREATEST_FLOAT), GREATEST_FLOAT);
}

DEVICE u64 join_words(u32 high, u32 low) {
    return ((u64)high << WORD_BITS) | low;
}

// Candidates. The greatest has the best score, and a tie goes to the lower id.
//
//   bit 63                   32 31                       0
//     | the score's sort key   | the token's complement   |

constexpr u64 NO_CANDIDATE = 0;
// This beats every candidate, so that a row with an infinity or a NaN gets no token.
constexpr u64 NOT_FINITE = ~0ull;
// A best candidate that has not been looked for. It could be any, so this beats them all too.
constexpr u64 UNKNOWN = ~0ull;

DEVICE u64 candidate(float score, int token) {
    return join_words(sort_key(score), ~u32(token));
}
DEVICE int token_of(u64 candidate) {
    return ~u32(candidate);
}
DEVICE u32 key_of(u64 candidate) {
    return candidate >> WORD_BITS;
}
DEVICE float score_of(u64 candidate) {
    return sorted_value(key_of(candidate));
}

DEVICE u64 best_in_warp(u64 best) {
#pragma unroll
    for (int step = WARP_SIZE / 2; step > 0; step /= 2) {
        best = max(best, join_words(shuffle_xor(key_of(best), step), shuffle_xor(u32(best), step)));
    }
    return best;
}

// One lane's share of a group.
struct LaneLogits {
    int first_token;
    float logits[LANE_TOKENS];

    // Calls `visit(token, logit)` for each token that is not banned.
    template <class Visit>
    DEVICE void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            if (logits[i] != banned()) visit(first_token + i * WARP_SIZE, logits[i]);
        }
    }
};

// The row of the block's output, with the settings of its draw.
struct DrawRow {
    Draw draw;
    const float* logits;
    int vocab;
    const u32* mask;
    const Adjustment* adjustments;
    Group* groups;
    int group_count;

    DEVICE explicit DrawRow(const SampleArgs& args) {
        draw = args.draws[blockIdx.x];
        logits = args.logits[blockIdx.x];
        vocab = args.logits.width;
        mask = args.step_table + draw.mask;
        adjustments = (const Adjustment*)(args.step_table + draw.adjustments);
        group_count = ceil_div(vocab, GROUP_TOKENS);
        groups = args.groups + blockIdx.x * group_count;
    }

    // The model's own logits. The places past the end of the vocabulary are banned.
    DEVICE LaneLogits read_raw(int group) const {
        LaneLogits lane;
        lane.first_token = group * GROUP_TOKENS + lane_id();
        // The loads come first and are behind no branch, so that they overlap.
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            lane.logits[i] = logits[min(lane.first_token + i * WARP_SIZE, vocab - 1)];
        }
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            if (lane.first_token + i * WARP_SIZE >= vocab) lane.logits[i] = banned();
        }
        return lane;
    }

    // The first adjustment from `first` up to `end` that is for this token or a later one, or else `end`.
    DEVICE int find_adjustment(int token, int first, int end) const {
        while (first < end) {
            const int middle = (first + end) / 2;
            if (adjustments[middle].token < token) {
                first = middle + 1;
            } else {
                end = middle;
            }
        }
        return first;
    }

    // A mask has a bit for each token, and allows none past its end.
    DEVICE bool is_allowed(int token) const {
        if (draw.mask_words == ABSENT) return true;
        return token / WORD_BITS < draw.mask_words && ((mask[token / WORD_BITS] >> (token % WORD_BITS)) & 1);
    }

    // The logit of a token that has been seen, and that is in the reply `count` times.
    DEVICE float penalized(float logit, int count) const {
        const float scaled = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
        const float penalty = count > 0 ? draw.presence_penalty + draw.frequency_penalty * count : 0.0f;
        return clamp_to_finite(clamp_to_finite(scaled) - penalty);
    }

    // What the mask and `celer_core::Adjustments` make of a token's logit.
    DEVICE float adjusted(int token, float logit, const GroupAdjustments& listed) const {
        if (!is_allowed(token)) return banned();
        int count = ABSENT;
        const int index = find_adjustment(token, listed.first, listed.end);
        if (index < listed.end && adjustments[index].token == token) {
            logit = fminf(logit + adjustments[index].bias, GREATEST_FLOAT);
            count = adjustments[index].count;
        }
        if (u32(token) == listed.pending_token) count = count == ABSENT ? 1 : count + 1;
        return count == ABSENT || logit == banned() ? logit : penalized(logit, count);
    }

    DEVICE LaneLogits adjusted(LaneLogits lane, const GroupAdjustments& listed) const {
        const bool changes_nothing =
            draw.mask_words == ABSENT && listed.first == listed.end && listed.pending_token == NO_TOKEN;
        if (changes_nothing) return lane;
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            lane.logits[i] = adjusted(lane.first_token + i * WARP_SIZE, lane.logits[i], listed);
        }
        return lane;
    }

    // A token's noise depends only on the draw's key and the token's id.
    DEVICE float gumbel_noise(int token) const {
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

    // The greatest of these is a sample from the softmax of their tokens.
    DEVICE u64 noisy_candidate(int token, float logit) const {
        return candidate(logit / draw.temperature + gumbel_noise(token), token);
    }
};

// A token's probability, as a multiple of that of a token whose logit is `top`.
DEVICE float mass_of(float logit, float top, float temperature) {
    return expf((logit - top) / temperature);
}

#endif
