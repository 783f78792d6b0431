// Pools the rows of each selected row's span. The grid is outputs, and runs of one column for each lane. The
// block's warps take the span's rows in turn.
//
// Defines: X, the type; IS_MAX; WARPS.
#include "step.cuh"

HOST_STRUCT(PoolArgs);

DEVICE float combine(float pooled, float x, float share) {
    return IS_MAX ? fmaxf(pooled, x) : fmaf(share, x, pooled);
}

KERNEL(WARPS* WARP_SIZE) pool(PoolArgs args) {
    __shared__ float of_warps[WARPS][WARP_SIZE];
    const int selected = args.selected[blockIdx.x];
    const Row row = args.rows[selected];
    const int first = selected - (row.position - row.span_position);
    const int col = blockIdx.y * WARP_SIZE + lane_id();
    await_previous_kernel();

    float pooled = IS_MAX ? NO_SCORE : 0.0f;
#pragma unroll 4
    for (int token = first + warp_id(); token < first + row.span_rows; token += WARPS) {
        const float share = args.shares[token][0], x = widen(args.x[token][min(col, args.y.width - 1)]);
        if (share != 0) pooled = combine(pooled, x, share);
    }
    of_warps[warp_id()][lane_id()] = pooled;
    __syncthreads();

    if (warp_id() > 0 || col >= args.y.width) return;
    for (int warp = 1; warp < WARPS; warp++) {
        pooled = combine(pooled, of_warps[warp][lane_id()], 1.0f);
    }
    args.y[blockIdx.x][col] = pooled;
}
