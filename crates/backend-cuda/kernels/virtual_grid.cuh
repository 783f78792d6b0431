// Runs an ordinary kernel as a phase of the megakernel, with no change to its source.
//
// The kernel is compiled as a device function inside this namespace, where the declarations below hide the
// built-in names. So it sees the grid that it was launched with. The megakernel's blocks take the blocks of
// that virtual grid in turn, and run each on their first consumer threads.
//
// No thread of the kernel may return while others still have a barrier to reach.
#ifndef VIRTUAL_GRID_CUH
#define VIRTUAL_GRID_CUH
#include "phase.cuh"

namespace virtual_grid {

__shared__ uint3 blockIdx, blockDim, gridDim;

DEVICE void __syncthreads() {
    sync_first_threads(blockDim.x);
}

// The grid barrier has already done the work of these two.
DEVICE void await_inputs() {}
DEVICE void start_next_kernel() {}

// Reads a kernel's parameters, each at its natural alignment.
struct Reader {
    const u8* args;
    int at = 0;
    template <class T>
    DEVICE const T& next() {
        at = (at + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
        return *(const T*)(args + at - sizeof(T));
    }
};

template <auto ENTRY>
struct KernelPhase : BasePhase {
    // Braces evaluate in order, which a call's parentheses need not.
    struct Call {
        template <class... P>
        DEVICE Call(const P&... parameters) {
            ENTRY(parameters...);
        }
    };
    template <class... P>
    DEVICE static void call(void (*)(P...), Reader reader) {
        Call{reader.next<P>()...};
    }

    // Sets the built-in names for one block of the virtual grid.
    DEVICE static void enter_block(u32 block, uint3 grid, const PhaseDescriptor& descriptor) {
        if (threadIdx.x != 0) return;
        blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        blockDim = {descriptor.threads, 1, 1};
        gridDim = grid;
    }

    DEVICE static void run(const PhaseDescriptor& descriptor, Pipeline&) {
        const uint3 grid = {descriptor.grid[0], descriptor.grid[1], descriptor.grid[2]};
        enter_block(::blockIdx.x, grid, descriptor);
        wait_for_phase_start();
        for (u32 block = ::blockIdx.x; block < grid.x * grid.y * grid.z; block += ::gridDim.x) {
            if (block != ::blockIdx.x) {
                sync_first_threads(CONSUMER_THREADS);
                enter_block(block, grid, descriptor);
                sync_first_threads(CONSUMER_THREADS);
            }
            if (threadIdx.x < descriptor.threads) call(ENTRY, Reader{(const u8*)descriptor.args});
        }
    }
};

} // namespace virtual_grid
#endif
