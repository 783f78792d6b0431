// Lists the items that are routed to each expert. A block takes an expert. The order within a list varies from
// run to run, and changes no result.
#include "work.cuh"

KERNEL(256) list_items(Slots slots, Work work) {
  __shared__ u32 count;
  u32* list = work.list(blockIdx.x);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  for (int row = threadIdx.x; row < work.rows; row += blockDim.x) {
    // A router never gives a row the same expert twice.
    int slot = 0;
    while (slot < slots.count && slots.ids[row][slot] != blockIdx.x) slot++;
    if (slot < slots.count) list[1 + atomicAdd(&count, 1)] = row * slots.count + slot;
  }
  __syncthreads();
  if (threadIdx.x == 0) list[0] = count;
}
