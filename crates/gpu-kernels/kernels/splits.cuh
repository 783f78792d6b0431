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

    // How many splits a row with this many keys has. That depends on no other row, so nor does the order of
    // its sums.
    DEVICE int used(int keys) const {
        return min(most, ceil_div(keys, min_keys));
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

// Merges element `i` of some partials, and a sink, which may be NO_SCORE. It loads BATCH partials at a time,
// so that their latencies overlap.
template <int BATCH>
DEVICE Merged merge(const Partial* parts, int count, int i, float sink) {
    Merged merged = {0, sink, 1};
#pragma unroll 1
    for (int first = 0; first < count; first += BATCH) {
        Merged batch[BATCH];
        float max_score = merged.max_score;
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const Partial& part = parts[min(first + j, count - 1)];
            batch[j] = {part.sums[i], part.max_score, part.total_weight};
            max_score = fmaxf(max_score, part.max_score);
        }
        const float correction = expf(merged.max_score - max_score);
        merged = {merged.sum * correction, max_score, merged.total_weight * correction};
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const float weight = first + j < count ? expf(batch[j].max_score - max_score) : 0.0f;
            merged.sum = fmaf(weight, batch[j].sum, merged.sum);
            merged.total_weight = fmaf(weight, batch[j].total_weight, merged.total_weight);
        }
    }
    return merged;
}

#endif
