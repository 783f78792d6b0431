// Runs an ordinary kernel as a phase of the megakernel, with no change to its source.
//
// The kernel is compiled as a device function inside this namespace, where the declarations below hide the
// built-in names. So it sees the grid that it was launched with. The megakernel's blocks take the blocks of
// that virtual grid in turn, and run each on their first consumer threads. If the phase is replicated, each
// of them takes the whole grid, and so can read its results without waiting for the grid barrier.
//
// The kernel must take one argument struct, and none of its threads may return while others still have a
// barrier to reach. It starts ahead of the grid barrier, and waits for that in `await_inputs`.
#ifndef VIRTUAL_GRID_CUH
#define VIRTUAL_GRID_CUH
#include "phase.cuh"

namespace virtual_grid {

__shared__ uint3 blockIdx, blockDim, gridDim;

DEVICE void __syncthreads() {
    sync_first_threads(blockDim.x);
}

// Whether each warp has waited for the grid barrier in this phase.
__shared__ bool has_started[CONSUMER_WARPS];

// The barrier hides the time of whatever the kernel loads before this.
DEVICE void await_inputs() {
    PhaseStart{has_started[warp_id()]}.wait();
    __syncwarp();
    if (lane_id() == 0) has_started[warp_id()] = true;
    __syncwarp();
}

DEVICE void start_next_kernel() {}

__shared__ ForwardedCopy output_copy;

template <class T>
DEVICE void forward_result(const T& stored_at, T value) {
    output_copy.send(&stored_at, value);
}

// Declared only so that `decltype` can name a kernel's argument struct.
template <class Args>
Args argument_of(void (*kernel)(Args));

template <auto ENTRY>
struct KernelPhase : BasePhase {
    typedef decltype(argument_of(ENTRY)) Args;

    // Sets the built-in names for one block of the virtual grid.
    DEVICE static void enter_block(u32 block, uint3 grid, const PhaseDescriptor& descriptor) {
        if (threadIdx.x != 0) return;
        blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        blockDim = {descriptor.threads, 1, 1};
        gridDim = grid;
        output_copy = descriptor.output;
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline&) {
        const uint3 grid = {descriptor.grid[0], descriptor.grid[1], descriptor.grid[2]};
        const u32 first = descriptor.is_replicated ? 0 : ::blockIdx.x;
        const u32 stride = descriptor.is_replicated ? 1 : ::gridDim.x;
        if (lane_id() == 0) has_started[warp_id()] = false;
        __syncwarp();
        for (u32 block = first; block < grid.x * grid.y * grid.z; block += stride) {
            if (block != first) sync_first_threads(CONSUMER_THREADS);
            enter_block(block, grid, descriptor);
            sync_first_threads(CONSUMER_THREADS);
            if (threadIdx.x < descriptor.threads) ENTRY(args_of<Args>(descriptor));
            __syncwarp();
            await_inputs();
        }
        await_inputs();
    }
};

} // namespace virtual_grid
#endif
