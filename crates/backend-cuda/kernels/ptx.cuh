// Names for the PTX instructions that several kernels use. Those of the tensor cores are in mma.cuh.
//
// The PTX manual: https://docs.nvidia.com/cuda/parallel-thread-execution/
#ifndef PTX_CUH
#define PTX_CUH
#include "common.cuh"

constexpr u32 ALL_LANES = ~0u;

DEVICE u32 shared_address(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
}

// Returns the same pointer into shared memory, in a form that the compiler must keep in a register. Otherwise
// it computes the pointer again in every iteration of a loop, from a special register that is slow to read.
template <class T>
DEVICE T* keep_in_register(T* pointer) {
    return (T*)__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(pointer), 0));
}

// The warp's index, in a form that tells the compiler that all its lanes agree. Code that branches on it can
// then keep its counters and addresses in uniform registers.
DEVICE int uniform_warp_id() {
    return __shfl_sync(ALL_LANES, warp_id(), 0);
}

#if HOPPER
// True in one lane of the warp. The compiler knows that, and so issues what follows without a loop over
// lanes.
DEVICE bool elect_one_lane() {
    u32 elected;
    asm volatile("{ .reg .pred is; elect.sync _|is, %1; selp.u32 %0, 1, 0, is; }"
                 : "=r"(elected)
                 : "n"(ALL_LANES));
    return elected;
}
#endif

constexpr int CACHE_LINE_BYTES = 128;

// Starts bringing some memory into the L2 cache.
DEVICE void prefetch_bytes(const void* start, int bytes) {
#pragma unroll 4
    for (int offset = 0; offset < bytes; offset += CACHE_LINE_BYTES) {
        asm volatile("prefetch.global.L2 [%0];" : : "l"((const u8*)start + offset));
    }
}

// Computes `(x & mask) | bits` in one instruction, which the compiler doesn't do when both are constants.
DEVICE u32 and_or(u32 x, u32 mask, u32 bits) {
    // lop3 takes the truth table of a function, which is the function's value at these three bytes.
    constexpr int TRUTH_TABLE = (0xf0 & 0xcc) | 0xaa;
    asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(x) : "r"(mask), "r"(bits), "n"(TRUTH_TABLE));
    return x;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Reads 16 bytes of global memory that another block may be writing, and never takes them from the L1 cache.
DEVICE uint4 poll(const void* from) {
    uint4 seen;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(seen.x), "=r"(seen.y), "=r"(seen.z), "=r"(seen.w)
                 : "l"(from)
                 : "memory");
    return seen;
}

// Asynchronous copies from global to shared memory. A thread commits the copies that it has started as a
// group, and later waits for its groups in order.

constexpr int CP_ASYNC_BYTES = 16;

// Starts copying CP_ASYNC_BYTES. If the source is not valid, nothing is read and zeros are written.
DEVICE void cp_async(void* to, const void* from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(valid ? CP_ASYNC_BYTES : 0)
                 : "memory");
}

// The same for one float.
DEVICE void cp_async_float(float* to, const float* from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(valid ? (int)sizeof(float) : 0)
                 : "memory");
}

DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's latest groups are unfinished.
template <int PENDING>
DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Named barriers, of which a block has 16. `__syncthreads` uses barrier 0, `sync_first_threads` those that
// follow it, and the megakernel the last three. A warp must arrive as one.
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-bar

// Waits until COUNT threads have arrived at the barrier.
template <int BARRIER, int COUNT>
DEVICE void barrier_sync() {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" : : "n"(BARRIER), "n"(COUNT) : "memory");
}

// Arrives at the barrier, and goes on without waiting.
template <int BARRIER, int COUNT>
DEVICE void barrier_arrive() {
    __syncwarp();
    asm volatile("bar.arrive %0, %1;" : : "n"(BARRIER), "n"(COUNT) : "memory");
}

// `__syncthreads` for the block's first `threads` threads, which must be a multiple of two warps. Each count
// has a barrier of its own, so threads that skip a narrow barrier can already wait at a wider one.
DEVICE void sync_first_threads(int threads) {
    const int barrier = threads / (2 * WARP_SIZE);
    __syncwarp();
    asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}
#endif
