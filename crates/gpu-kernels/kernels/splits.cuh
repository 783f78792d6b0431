// How a row's keys are split among blocks, and how the blocks' partial softmaxes are merged.
//
// Flash-Decoding: https://crfm.stanford.edu/2023/10/12/flashdecoding.html
//
// Defines: VALUE_DIM.
#ifndef SPLITS_CUH
#define SPLITS_CUH
#include "step.cuh"

// Attention over some of a row's keys. Each key's weight is exp(score - max_score).
struct Partial {
    // The sum of the weighted values.
    float sums[VALUE_DIM];
    float max_score;
    float total_weight;
};

struct Splits {
    HOST_FIELDS(Splits);

    // Fewer keys than this are not worth a block.
    static constexpr int MIN_KEYS = 128;

    // How many splits a row with this many keys has. That depends on no other row, so nor does the order of
    // its sums.
    DEVICE int used(int keys) const {
        return min(most, ceil_div(keys, MIN_KEYS));
    }

    // The partials of one head, one for each split.
    DEVICE Partial* of(int listed_row, int head, int heads) const {
        return partials + ((u64)listed_row * heads + head) * most;
    }
};

// One element of a `Partial`.
struct Merged {
    float sum, max_score, total_weight;

    // The result, if this covers all the keys.
    DEVICE float mean() const {
        return sum / total_weight;
    }
};

// Merges element `i` of some partials, and a sink, which may be NO_SCORE.
DEVICE Merged merge(const Partial* parts, int count, int i, float sink) {
    float max_score = sink;
    for (int part = 0; part < count; part++) {
        max_score = fmaxf(max_score, parts[part].max_score);
    }
    float sum = 0, total_weight = expf(sink - max_score);
    for (int part = 0; part < count; part++) {
        const float weight = expf(parts[part].max_score - max_score);
        sum = fmaf(weight, parts[part].sums[i], sum);
        total_weight = fmaf(weight, parts[part].total_weight, total_weight);
    }
    return {sum, max_score, total_weight};
}

#endif
