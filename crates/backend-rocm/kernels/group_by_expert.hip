// Lists the items that are routed to each expert, in the layout of work.cuh. A block takes one expert.
//
// The order within a list varies from run to run, and changes no result.
//
// Defines: those of work.cuh, and THREADS.
#include "work.cuh"

HOST_STRUCT(GroupByExpertArgs);

KERNEL(THREADS) group_by_expert(GroupByExpertArgs args) {
    __shared__ u32 count;
    const Slots& slots = args.slots;
    const u32 expert = blockIdx.x;

    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for (int row = threadIdx.x; row < args.work.rows; row += blockDim.x) {
        // A router never gives a row the same expert twice, so the first match is the only one.
        int slot = 0;
        while (slot < SLOTS && slots.ids[row][slot] != expert)
            slot++;
        if (slot < SLOTS) {
            const u32 index = atomicAdd(&count, 1);
            args.work.expert_item(expert, index) = row * SLOTS + slot;
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) args.work.expert_count(expert) = count;
}
