// The mean over each group of tokens so far, weighted by the softmax of their gates.
//
// A thread takes one channel of the result through a whole span, so only the blocks of a span's first row
// have work. A sequence's state is a `Mean` for each channel of the input.
//
// Defines: V and G, the types; GATED, if there are gates; OVERLAPS, if the first half of the input goes to
// the next group; THREADS.
#include "step.cuh"

// An online softmax.
struct Mean {
    float max = NO_SCORE, total = 0, sum = 0;

    DEVICE void add(float value, float gate) {
        const float new_max = fmaxf(max, gate);
        const float old_share = expf(max - new_max), share = expf(gate - new_max);
        total = fmaf(total, old_share, share);
        sum = fmaf(sum, old_share, value * share);
        max = new_max;
    }
};

HOST_STRUCT(PoolGroupsArgs);

// The grid is rows, and runs of channels.
KERNEL(THREADS) pool_groups(PoolGroupsArgs args) {
    await_previous_kernel();
    const Row row = args.rows[blockIdx.x];
    const int channel = blockIdx.y * THREADS + threadIdx.x;
    if (row.position != row.span_position || channel >= args.y.width) return;

    const int own_channel = OVERLAPS ? args.y.width + channel : channel;
    Mean* state = args.states + (u64)row.slot * args.values.width;
    const SpanSlots slots(args.rows, blockIdx.x, row);
    Mean current, next;
    if (row.position > 0) current = state[own_channel];
    if (row.position > 0 && OVERLAPS) next = state[channel];

    for (int time = 0; time < row.span_rows; time++) {
        const int r = blockIdx.x + time, place = (row.position + time) % args.period;
        const auto add_to = [&](Mean& mean, int column) {
            const float gate = GATED ? widen(args.gates[r][column]) : 0.0f;
            const float bias = args.gate_bias ? args.gate_bias[place * args.values.width + column] : 0.0f;
            mean.add(widen(args.values[r][column]), gate + bias);
        };
        if (place == 0) {
            current = next;
            next = Mean();
        }
        add_to(current, own_channel);
        if (OVERLAPS) add_to(next, channel);
        args.y[r][channel] = current.sum / current.total;
        if (!slots.stores_after(r)) continue;
        Mean* stored = state + (long long)slots.offset(r) * args.values.width;
        stored[own_channel] = current;
        if (OVERLAPS) stored[channel] = next;
    }
}
