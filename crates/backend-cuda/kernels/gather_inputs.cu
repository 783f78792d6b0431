// Copies each item's input to a row that the tensor-core matmuls can read: aligned bf16, padded with zeros to
// whole tiles. The rows are in sorted order, if there is one. A block takes one item.
//
// Defines: those of matmul.cuh; X, the input's type.
#include "matmul.cuh"

HOST_STRUCT(GatherInputsArgs);

KERNEL(128) gather_inputs(const GatherInputsArgs args) {
    constexpr int VECTOR_LEN = 8;
    typedef Pack<bf16, VECTOR_LEN> Vector;
    await_previous_kernel();

    const int item = args.order ? args.order[blockIdx.x] : blockIdx.x;
    const X* input = args.slots.input(args.x, item);
    const bool needs_no_conversion = sizeof(X) == sizeof(bf16) && (u64)input % sizeof(Vector) == 0;
    for (int col = threadIdx.x * VECTOR_LEN; col < args.gathered.width; col += blockDim.x * VECTOR_LEN) {
        Vector vector;
        if (needs_no_conversion && col + VECTOR_LEN <= args.cols) {
            vector = *(const Vector*)(input + col);
        } else {
#pragma unroll
            for (int i = 0; i < VECTOR_LEN; i++) {
                assign(vector.at[i], col + i < args.cols ? widen(input[col + i]) : 0.0f);
            }
        }
        *(Vector*)(args.gathered[blockIdx.x] + col) = vector;
    }
}
