// Ops that compute each element of the result apart.
//
// Defines: those of fill.cuh; A and B, the types of the inputs; GATE.
#include "fill.cuh"
#include "gate.cuh"

HOST_STRUCT(AddArgs);
HOST_STRUCT(ScaleArgs);
HOST_STRUCT(ClampArgs);
HOST_STRUCT(StandardizeArgs);
HOST_STRUCT(PositionScaleArgs);
HOST_STRUCT(GateArgs);
HOST_STRUCT(ConcatArgs);
HOST_STRUCT(PermuteArgs);
HOST_STRUCT(SelectRowsArgs);
HOST_STRUCT(ExpertSumArgs);

KERNEL(THREADS) add(AddArgs args) {
    fill(args.y, [&](int row, int col) {
        return fmaf(args.factor, widen(args.b[row][col]), widen(args.a[row][col]));
    });
}

KERNEL(THREADS) scale(ScaleArgs args) {
    fill(args.y, [&](int row, int col) {
        const float scaled = widen(args.x[row][col]) * args.factor;
        return args.cap > 0 ? args.cap * tanhf(scaled / args.cap) : scaled;
    });
}

// Unlike `fminf` and `fmaxf`, this keeps a NaN.
KERNEL(THREADS) clamp_between(ClampArgs args) {
    fill(args.y, [&](int row, int col) {
        const float x = widen(args.x[row][col]);
        return x > args.most ? args.most : x < args.least ? args.least : x;
    });
}

KERNEL(THREADS) standardize(StandardizeArgs args) {
    fill(args.y,
         [&](int row, int col) { return (widen(args.x[row][col]) - args.bias[col]) * args.gain[col]; });
}

KERNEL(THREADS) position_scale(PositionScaleArgs args) {
    fill(args.y,
         [&](int row, int col) { return widen(args.x[row][col]) * args.scale.at(args.rows[row].position); });
}

KERNEL(THREADS) gate(GateArgs args) {
    fill(args.y, [&](int row, int col) {
        const int cols_per_gate = args.up.width / args.gates.width;
        const float input = widen(args.gates[row][col / cols_per_gate]);
        return gated<GATE>(input, widen(args.up[row][col]), args.alpha, args.limit);
    });
}

// Each head of the result is a head of `a`, and then a head of `b`.
KERNEL(THREADS) concat(ConcatArgs args) {
    fill(args.y, [&](int row, int col) {
        const int a_dim = args.a.width / args.heads;
        const int b_dim = args.b.width / args.heads;
        const int head = col / (a_dim + b_dim);
        const int i = col % (a_dim + b_dim);
        return i < a_dim ? widen(args.a[row][head * a_dim + i])
                         : widen(args.b[row][head * b_dim + i - a_dim]);
    });
}

KERNEL(THREADS) permute(PermuteArgs args) {
    fill(args.y, [&](int row, int col) {
        const int slot = col / args.len;
        const u64 matrix = args.expert_ids.data ? args.expert_ids[row][slot] : 0;
        // The slots may all share one input.
        const int first = slot * args.len % args.x.width;
        return widen(args.x[row][first + int(args.orders[matrix * args.len + col % args.len])]);
    });
}

KERNEL(THREADS) select_rows(SelectRowsArgs args) {
    fill(args.y, [&](int row, int col) { return widen(args.x[args.selected[row]][col]); });
}

KERNEL(THREADS) expert_sum(ExpertSumArgs args) {
    fill(args.y, [&](int row, int col) {
        float sum = 0;
        for (int slot = 0; slot < args.shares.width; slot++) {
            const float share = widen(args.shares[row][slot]);
            sum = fmaf(share, widen(args.results[row][slot * args.y.width + col]), sum);
        }
        return sum;
    });
}
