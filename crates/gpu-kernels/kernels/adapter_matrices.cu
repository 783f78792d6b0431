// Lists each row's matrices in a stack that has several for each adapter. A block takes a row.
//
// Defines: THREADS.
#include "common.cuh"

HOST_STRUCT(AdapterMatricesArgs);

KERNEL(THREADS) adapter_matrices(AdapterMatricesArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x;
    const u32 first = args.adapter_ids[row][0] * args.each;
    for (int slot = threadIdx.x; slot < args.ids.width; slot += THREADS) {
        args.ids[row][slot] = first + (args.expert_ids.data ? args.expert_ids[row][slot] : slot);
    }
}
