// Hopper's asynchronous matmul, `wgmma`, with A in registers and B in shared memory. Four warps issue it
// together, and in each of them A and C are laid out as for `mma`.
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
//
// Defines: those of gemm_tile.cuh; WGMMA_TOKENS, the N of one instruction; WGMMA_INSTRUCTION and
// WGMMA_ACCUMULATORS, which spell out operand lists that the preprocessor can't count out.
#ifndef WGMMA_CUH
#define WGMMA_CUH
#include "gemm_tile.cuh"

// One instruction takes this much of each token, which is 16 columns in bf16 and 32 in FP8.
constexpr int WGMMA_K_BYTES = 32;
constexpr int K_TILE_STEPS = K_TILE_BYTES / WGMMA_K_BYTES;

// A matrix descriptor tells `wgmma` where its B operand is in shared memory. It counts in units of 16 bytes.
//
//    63 62         45          32        13           0
//   +-----+-------+--------------+------+--------------+
//   |  1  |       | from 8 tokens|      |   address    |    1 in the top field is the 128-byte swizzle.
//   |     |       | to the next 8|      |              |
//   +-----+-------+--------------+------+--------------+
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
struct MatrixDescriptor {
    static constexpr int UNIT_BYTES = 16;
    u64 bits;

    DEVICE static MatrixDescriptor of(const u8* inputs) {
        constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
        constexpr u64 STRIDE = u64(SWIZZLE_BYTES / UNIT_BYTES) << 32;
        constexpr u32 ADDRESS_MASK = (1 << 18) - 1;
        return {SWIZZLE_128_BYTES | STRIDE | ((shared_address(inputs) & ADDRESS_MASK) / UNIT_BYTES)};
    }

    // The part that starts at this token, and at this step along K.
    DEVICE MatrixDescriptor at(int token, int step) const {
        return {bits + (token * K_TILE_BYTES + step * WGMMA_K_BYTES) / UNIT_BYTES};
    }
};

// Must come between other uses of the registers and a `wgmma`.
DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Starts computing C += A B, or without ACCUMULATE C = A B. The registers must be left alone until it is
// done.
template <bool ACCUMULATE = true>
DEVICE void wgmma(float* c, const u32* a, MatrixDescriptor b) {
    asm volatile(WGMMA_INSTRUCTION
                 : WGMMA_ACCUMULATORS(c)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "n"(int(ACCUMULATE)));
}

// Makes a group of the instructions that have been started.
DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest group.
DEVICE void wgmma_wait_for_previous() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Waits for every group, after which `c` may be read.
DEVICE void wgmma_wait(float* c) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : WGMMA_ACCUMULATORS(c) : : "memory");
}
#endif
