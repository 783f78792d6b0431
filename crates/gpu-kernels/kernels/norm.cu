// RMS norm, alone or after the ops that add a branch to the residual stream. Its stages run in this order:
//
//     x --> EXPERTS ------> NORM_BRANCH --> ADD -------------> NORM --> y
//           weighted sum    branch_norm     (residual + factor norm
//                                           * branch)
//                                           * sum_scale --> sum
//
// A block takes one run of LEN elements, and keeps it in registers. Every stage rounds as a kernel of its
// own would, and all variants share this text, so the fused result is bit-identical to the unfused one.
//
// Root Mean Square Layer Normalization: https://arxiv.org/abs/1910.07467
//
// Defines: X, the branch's type; R, the residual's; Y, the type of activations; LEN; THREADS; GROUPED, if
// each run has its own part of the gain; and the stages, of which EXPERTS is the number to sum, or zero.
#include "common.cuh"

HOST_STRUCT(RmsNormArgs);

// The elements that a thread holds.
constexpr int EACH = ceil_div(LEN, THREADS);

// Where this thread's element `i` lies in the run.
DEVICE int element(int i) {
    return i * THREADS + threadIdx.x;
}

DEVICE bool is_within(int i) {
    return (i + 1) * THREADS <= LEN || element(i) < LEN;
}

// Threads past the end read the last element, so that no load is behind a branch and all of them overlap.
DEVICE int clamped_element(int i) {
    return is_within(i) ? element(i) : LEN - 1;
}

struct Gains {
    float at[EACH];

    DEVICE void load(Norm norm) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            at[i] = norm.gain[(GROUPED ? blockIdx.y * LEN : 0) + clamped_element(i)];
        }
    }
};

DEVICE void normalise(float (&values)[EACH], const Gains& gains, float eps) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        squares = fmaf(values[i], values[i], squares);
    }
    const float factor = inverse_rms(block_reduce_sum(squares), LEN, eps);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        values[i] = rounded<Y>(values[i] * factor * gains.at[i]);
    }
}

// Adds each expert's result, times its share, to `values`.
DEVICE void sum_experts(const RmsNormArgs& args, int row, float (&values)[EACH]) {
#pragma unroll 8
    for (int slot = 0; slot < EXPERTS; slot++) {
        const float share = args.shares[row][slot];
        const X* results = args.x[row] + slot * LEN;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            values[i] = fmaf(share, widen(results[clamped_element(i)]), values[i]);
        }
    }
}

// The grid is rows, and the runs within a row.
KERNEL(THREADS) rms_norm(RmsNormArgs args) {
    // The gains are weights, so they are loaded while the kernel before is still running.
    Gains branch_gains, gains;
    if (NORM_BRANCH) branch_gains.load(args.branch_norm);
    if (NORM) gains.load(args.norm);
    await_previous_kernel();

    const int row = blockIdx.x;
    const int first = blockIdx.y * LEN;
    float values[EACH] = {}, residual[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (ADD) residual[i] = widen(args.residual[row][clamped_element(i)]);
        if (!EXPERTS) values[i] = widen(args.x[row][first + clamped_element(i)]);
    }
    sum_experts(args, row, values);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        values[i] = is_within(i) ? values[i] : 0.0f;
    }

    if (NORM_BRANCH) normalise(values, branch_gains, args.branch_norm.eps);

    if (ADD) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (is_within(i)) {
                values[i] = fmaf(args.factor, values[i], residual[i]) * args.sum_scale;
                args.sum[row][element(i)] = values[i];
            }
        }
    }

    if (NORM) {
        normalise(values, gains, args.norm.eps);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (!is_within(i)) continue;
            Y result;
            assign(result, values[i]);
            Y& to = args.y[row][first + element(i)];
            forward_result(to, result);
            to = result;
        }
    }
}
