// How the blocks of decode_attention.cu merge the splits of a row and group. `Step` is its `StepValues`.
//
// Defines: those of decode_share.cuh; GQA_GROUP; FEW_SPLITS, the most that one block merges alone.
#ifndef DECODE_MERGE_CUH
#define DECODE_MERGE_CUH
#include "decode_share.cuh"
#include "flash_attention.cuh"
#include "split_kv.cuh"

constexpr int HEAD_PAIRS = KEY_DIM / 2;
// The pairs of dims in the outputs of a group.
constexpr int GROUP_PAIRS = GQA_GROUP * HEAD_PAIRS;

// Where the splits of a row and group leave their states for one pair of dims.
struct PublishedPair {
    Mailbox* first;
    int stride;

    DEVICE PublishedPair(const Args& args, const Share& share, int pair)
        : first(args.published + share.row_head * GROUP_PAIRS + pair),
          stride(args.cache.heads * GROUP_PARTS * args.row_count * GROUP_PAIRS) {}

    DEVICE Mailbox* of(int split) const {
        return first + split * stride;
    }
};

// Whether the last of some splits can collect the others in a few trips to the L2 cache. If not, it publishes
// its states too, which takes one more trip, and `merge_published` does the rest.
DEVICE bool last_split_merges(int splits) {
    return splits <= FEW_SPLITS;
}

template <class Step>
DEVICE void store_pair(const Args& args, const Share& share, const Step& step, int pair,
                       AttentionState state) {
    const float inverse = __fdividef(1.0f, state.sum);
    u32* output_pairs = (u32*)args.y[share.row];
    step.store(output_pairs + share.group * GROUP_PAIRS + pair,
               to_bf16x2(state.output.x * inverse, state.output.y * inverse));
}

// Merges all the splits of a row and group, for one share's part of the pairs. Some neighbouring lanes take
// each pair, so that each of them polls only once.
template <class Step>
DEVICE void merge_published(const Args& args, const Share& share, Step& step) {
    if (last_split_merges(share.row_splits)) return;
    int lanes = 1;
    while (lanes * STATES_PER_POLL < share.row_splits) {
        lanes *= 2;
    }
    const int warp_pairs = WARP_SIZE / lanes, first_split = lane_id() % lanes * STATES_PER_POLL;
    const int shares = args.max_shares;
    step.wait_to_store();
#pragma unroll 1
    for (int first = (warp_id() * shares + share.index) * warp_pairs; first < GROUP_PAIRS;
         first += WARPS * shares * warp_pairs) {
        const int pair = first + lane_id() / lanes;
        const int count = pair < GROUP_PAIRS ? min(share.row_splits - first_split, STATES_PER_POLL) : 0;
        const PublishedPair published(args, share, pair);
        const AttentionState own = collect_states({}, published.of(first_split), published.stride, count);
        const AttentionState merged = merge_across_lanes(own, lanes);
        if (first_split == 0 && pair < GROUP_PAIRS) store_pair(args, share, step, pair, merged);
    }
}
#endif
