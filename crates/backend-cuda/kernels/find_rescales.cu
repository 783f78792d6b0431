// Computes each row's factor for a split norm once, so that the blocks of a GEMM need not all do it. A warp
// takes one row.
//
// Defines: those of matmul.cuh.
#include "matmul.cuh"

HOST_STRUCT(FindRescalesArgs);

KERNEL(128) find_rescales(const FindRescalesArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_id();
    if (row < args.rows) args.rescales[row] = args.epilogue.rescale(row);
}
