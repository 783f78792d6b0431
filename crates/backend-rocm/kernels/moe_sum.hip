// Sums each row's expert results, weighted by the router. The grid's y is the row.
//
// It follows the down projection in steps that are too long for fused_moe_down.hip, and sums as that does.
//
// Defines: Y, the type of the experts' results, and THREADS.
#include "common.cuh"

HOST_STRUCT(MoeSumArgs);

KERNEL(THREADS) moe_sum(MoeSumArgs args) {
    const int row = blockIdx.y;
    const int feature = blockIdx.x * blockDim.x + threadIdx.x;
    if (feature >= args.y.width) return;

    float total = 0;
    for (int slot = 0; slot < args.routing_weights.width; slot++) {
        const float result = widen(args.expert_results[row][slot * args.y.width + feature]);
        total = fmaf(args.routing_weights[row][slot], result, total);
    }
    args.y[row][feature] = total;
}
