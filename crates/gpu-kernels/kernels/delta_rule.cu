// The gated delta rule, one token after another.
//
// Defines: those of delta_rule.cuh and recurrence.cuh.
#include "delta_rule.cuh"
#include "recurrence.cuh"

HOST_STRUCT(SequentialDeltaRuleArgs);

// What one token brings to one warp.
struct Token {
    float a, b, q[EACH], k[EACH], v[WARP_CHANNELS];

    DEVICE Token(const DeltaRuleArgs& args, int row, const DeltaHead& head, WarpChannels channels) {
        a = widen(args.a[row][channels.head]);
        b = widen(args.b[row][channels.head]);
        load_vector(q, args.q[row] + head.key_start);
        load_vector(k, args.k[row] + head.key_start);
        channels.load(v, args.v[row]);
    }
};

KERNEL(THREADS) delta_rule(SequentialDeltaRuleArgs launch) {
    const DeltaRuleArgs& args = launch.rule;
    const int first_row = launch.spans.first_row(blockIdx.x);
    const Row row = args.rows[first_row];
    const WarpChannels channels;
    if (row.position != row.span_position || channels.head >= args.a.width) return await_previous_kernel();
    const DeltaHead head(args, channels.head, row.slot);
    WarpState state(channels, head.state, row.position);
    const SpanSlots slots(args.rows, first_row, row);
    await_previous_kernel();

    const auto load = [&](int r) { return Token(args, r, head, channels); };
    for_each_token(first_row, slots, state, args.v.width, load, [&](int r, const Token& token) {
        const float decay = expf(head.log_decay(token.a)), beta = sigmoid(token.b);
        const float k_factor = key_factor(dot(token.k, token.k));
        const float q_factor = query_factor(dot(token.q, token.q));
        // Nothing is stored until the end, so that the channels' reductions can overlap.
        float results[WARP_CHANNELS];
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
            results[c] = dot(token.k, state.at[c]);
        }
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; c++) {
            const float delta = beta * (token.v[c] - decay * k_factor * results[c]);
            state.update(c, decay, k_factor * delta, token.k);
            results[c] = q_factor * dot(token.q, state.at[c]);
        }
        channels.store(args.y[r], results);
    });
}
