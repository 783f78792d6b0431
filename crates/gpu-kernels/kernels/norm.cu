// RMS norm, alone, after adding a branch to the residual stream, or before a gate. All the forms are this one
// text, so a fused op is bit-identical to its parts.
//
// Defines: those of norm.cuh; X, R and G, the types of the branch, the residual and the gates; ADD; GATE;
// GROUPED, if each run has its own part of the gain.
#include "gate.cuh"
#include "norm.cuh"

HOST_STRUCT(RmsNormArgs);

// The grid is rows, and the runs within a row.
KERNEL(THREADS) rms_norm(RmsNormArgs args) {
    const int row = blockIdx.x, first = (blockIdx.y * THREADS + threadIdx.x) / RUN_THREADS * LEN;
    if (first >= args.x.width) return await_previous_kernel();
    // The gains are weights, so they are loaded while the kernel before is still running.
    Run gains, values, gates;
    gains.load(args.norm.gain + (GROUPED ? first : 0));
    await_previous_kernel();

    values.load(args.x[row] + first);
    if (GATE != UNGATED) gates.load(args.gates[row] + first);
    if (ADD) {
        const Run branch = values;
        values.load(args.residual[row]);
        values.add(args.factor, branch);
        values.store<false>(args.sum[row]);
    }
    Run result = values.normalised(gains, args.norm.eps);
    if (GATE != UNGATED) {
#pragma unroll
        for (int i = 0; i < Run::EACH; i++) {
            result.at[i] = gated<GATE>(gates.at[i], result.at[i], args.alpha, args.limit);
        }
    }
    result.store<true>(args.y[row] + first);
}
