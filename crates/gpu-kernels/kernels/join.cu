// The end of a residual branch, and the start of the next. A block takes a row, through these stages:
//
//     x ---> EXPERTS ---> norm --+
//            weighted sum        +--> NORM_BRANCH --> (residual + factor * branch) * sum_scale --> sum
//     side -------------> norm --+                                                                  |
//                         or gate                                   a norm or a copy for each of READERS
//
// Defines: those of norm.cuh; X, S, G and R, the types of the branch, the side, its gate and the residual;
// EXPERTS, the number to sum, or zero; NORMED_SIDE or GATED_SIDE, if it has a side; NORM_BRANCH; READERS, and
// COPIES of them, which are the last.
#include "norm.cuh"

HOST_STRUCT(JoinArgs);

// The places of the norms in the arguments.
constexpr int X_NORM = 0, SIDE_NORM = 1, BRANCH_NORM = NORMED_SIDE ? 2 : 0;
constexpr int FIRST_READER = BRANCH_NORM + NORM_BRANCH;
constexpr int NORMS = FIRST_READER + READERS - COPIES;

DEVICE Run load_branch(const JoinArgs& args, int row) {
    Run branch;
    if (!EXPERTS) branch.load(args.x[row]);
#pragma unroll 8
    for (int slot = 0; slot < EXPERTS; slot++) {
        Run result;
        result.load(args.x[row] + slot * LEN);
        branch.add(args.shares[row][slot], result);
    }
    return branch;
}

KERNEL(THREADS) join(JoinArgs args) {
    // The gains are weights, so they are loaded while the kernel before is still running. There are some to
    // spare, for the stages that are compiled but never run.
    Run gains[NORMS + 3];
#pragma unroll
    for (int i = 0; i < NORMS; i++) {
        gains[i].load(args.gains + i * LEN);
    }
    await_previous_kernel();

    const int row = blockIdx.x;
    Run sum, side;
    sum.load(args.residual[row]);
    if (NORMED_SIDE || GATED_SIDE) side.load(args.side[row]);
    const float side_logit = GATED_SIDE ? widen(args.side_gate[row][0]) : 0.0f;
    Run branch = load_branch(args, row);
    if (GATED_SIDE) {
        // The product is rounded as a kernel of its own would round it.
        const float gate = sigmoid(side_logit);
#pragma unroll
        for (int i = 0; i < Run::EACH; i++) {
            branch.at[i] += rounded<Y>(gate * side.at[i]);
        }
    }
    if (NORMED_SIDE) {
        branch = branch.normalised(gains[X_NORM], args.eps[X_NORM]);
        branch.add(1.0f, side.normalised(gains[SIDE_NORM], args.eps[SIDE_NORM]));
    }
    if (NORM_BRANCH) branch = branch.normalised(gains[BRANCH_NORM], args.eps[BRANCH_NORM]);

    sum.add(args.factor, branch);
#pragma unroll
    for (float& element : sum.at) {
        element *= args.sum_scale;
    }
    sum.store<false>(args.sum[row]);

    const float squares = READERS > COPIES ? sum.sum_of_squares() : 0.0f;
#pragma unroll
    for (int reader = 0; reader < READERS; reader++) {
        const int norm = FIRST_READER + reader;
        const Run input = norm < NORMS ? sum.normalised(gains[norm], args.eps[norm], squares) : sum;
        if (reader == 0) {
            input.store<true>(args.inputs[reader][row]);
        } else {
            input.store<false>(args.inputs[reader][row]);
        }
    }
}
