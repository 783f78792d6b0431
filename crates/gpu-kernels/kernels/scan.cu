// Mamba-2's selective scan, one token after another.
//
// Defines: those of scan.cuh and recurrence.cuh.
#include "recurrence.cuh"
#include "scan.cuh"

HOST_STRUCT(SequentialScanArgs);

// What one token brings to one warp.
struct Token {
    float dt, b[EACH], c[EACH], x[WARP_CHANNELS], z[WARP_CHANNELS];

    DEVICE Token(const ScanArgs& args, int row, const ScanHead& head, WarpChannels channels) {
        dt = widen(args.dt[row][channels.head]);
        load_vector(b, args.b[row] + head.group_start);
        load_vector(c, args.c[row] + head.group_start);
        channels.load(x, args.x[row]);
        channels.load(z, args.z[row]);
    }
};

KERNEL(THREADS) selective_scan(SequentialScanArgs launch) {
    const ScanArgs& args = launch.scan;
    const int first_row = launch.spans.first_row(blockIdx.x);
    const Row row = args.rows[first_row];
    const WarpChannels channels;
    if (row.position != row.span_position || channels.head >= args.dt.width) return await_previous_kernel();
    const ScanHead head(args, channels.head, row.slot);
    WarpState state(channels, head.state, row.position);
    const SpanSlots slots(args.rows, first_row, row);
    await_previous_kernel();

    const auto load = [&](int r) { return Token(args, r, head, channels); };
    for_each_token(first_row, slots, state, args.x.width, load, [&](int r, const Token& token) {
        const float time_step = head.time_step(token.dt);
        const float decay = expf(head.log_decay_rate * time_step);
        float results[WARP_CHANNELS];
#pragma unroll
        for (int k = 0; k < WARP_CHANNELS; k++) {
            state.update(k, decay, time_step * token.x[k], token.b);
            results[k] = silu_gated(head.with_skip(dot(token.c, state.at[k]), token.x[k]), token.z[k]);
        }
        channels.store(args.y[r], results);
    });
}
