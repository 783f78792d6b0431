// RMS norm, alone or after adding a branch to the residual stream. Both forms are this one text, so the fused
// op is bit-identical to an add followed by a norm. A block takes one run of a row.
//
// Defines: those of norm.cuh; X, the branch's type; R, the residual's; ADD; GROUPED, if each run has its own
// part of the gain.
#include "norm.cuh"

HOST_STRUCT(RmsNormArgs);

// The grid is rows, and the runs within a row.
KERNEL(THREADS) rms_norm(RmsNormArgs args) {
    const int row = blockIdx.x, first = blockIdx.y * LEN;
    // The gains are weights, so they are loaded while the kernel before is still running.
    Run gains, values;
    gains.load(args.norm.gain + (GROUPED ? first : 0));
    await_previous_kernel();

    values.load(args.x[row] + first);
    if (ADD) {
        const Run branch = values;
        values.load(args.residual[row]);
        values.add(args.factor, branch);
        values.store<false>(args.sum[row]);
    }
    values.normalised(gains, args.norm.eps).store<true>(args.y[row] + first);
}
