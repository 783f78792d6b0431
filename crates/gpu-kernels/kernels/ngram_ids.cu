// Hashes the n-grams that end at each token. A block takes a whole span, so only those of a span's first row
// have work. A sequence's state is its last HISTORY tokens, oldest first.
//
// Defines: MULTIPLIERS, a list that goes from an n-gram's last token back; HEADS, a list of `Head`s; HISTORY;
// THREADS.
#include "step.cuh"

HOST_STRUCT(NgramIdsArgs);

struct Head {
    int length;
    u32 size, offset;
};

KERNEL(THREADS) ngram_ids(NgramIdsArgs args) {
    const u64 multipliers[] = {MULTIPLIERS};
    const Head heads[] = {HEADS};
    await_previous_kernel();
    const Row row = args.rows[blockIdx.x];
    if (row.position != row.span_position) return;

    u32* state = args.states + (u64)row.slot * HISTORY;
    // Times count from the start of the span.
    const auto token_at = [&](int time) {
        if (time >= 0) return token_of(args.rows[blockIdx.x + time], args.chosen);
        return row.position + time >= 0 ? state[HISTORY + time] : args.boundary;
    };
    for (int item = threadIdx.x; item < row.span_rows * args.ids.width; item += THREADS) {
        const int time = item / args.ids.width, index = item % args.ids.width;
        u64 hash = token_at(time) * multipliers[0];
        bool is_cut = false;
        for (int back = 1; back < heads[index].length; back++) {
            const u32 token = is_cut ? args.boundary : token_at(time - back);
            is_cut = token == args.boundary;
            hash ^= token * multipliers[back];
        }
        args.ids[blockIdx.x + time][index] = heads[index].offset + hash % heads[index].size;
    }

    __syncthreads();
    if (threadIdx.x > 0) return;
    // The first slot is written last, and each of its places is filled from a later one. So none is
    // overwritten before it is read.
    for (int time = row.span_rows - 1, stored_slot = -1; time >= 0 && stored_slot != row.slot; time--) {
        stored_slot = args.rows[blockIdx.x + time].slot;
        for (int i = 0; i < HISTORY; i++) {
            args.states[(u64)stored_slot * HISTORY + i] = token_at(time + 1 + i - HISTORY);
        }
    }
}
