// The instructions of gemm.cu on Hopper: TMA copies, `wgmma`, and clusters for split-K.
//
// Defines: those of gemm.cu; MAP_ROWS_PER_TILE; WGMMA_INSTRUCTION and WGMMA_ACCUMULATORS, which spell out
// operand lists that the preprocessor can't count out.
#ifndef GEMM_HOPPER_CUH
#define GEMM_HOPPER_CUH
#include "gemm_tile.cuh"

// The driver's CUtensorMap.
struct alignas(64) TensorMap {
    HOST_FIELDS(TensorMap);
};

HOST_STRUCT(GemmMaps);

// Where the producers copy from.
struct Sources {
    const GemmMaps& maps;

    DEVICE void load_weights(Ring& ring, int stage, u8* to, const BlockTile& tile, int chunk) const {
        // A tile can be wider than a box of the tensor map, which then sees it as several rows.
        const int col = chunk * MAP_ROWS_PER_TILE;
        ring.fill_from_map(WEIGHTS, stage, to, &maps.weights, col, tile.first_tile_row, STAGE_WEIGHT_BYTES);
    }

    DEVICE void load_inputs(Ring& ring, int stage, u8* to, const BlockTile& tile, int chunk) const {
        ring.fill_from_map(INPUTS, stage, to, &maps.inputs, chunk, tile.tokens.first, STAGE_INPUT_BYTES);
    }
};

// A matrix descriptor tells `wgmma` where its B operand is in shared memory. It counts in units of 16 bytes.
//
//    63 62         45          32        13           0
//   +-----+-------+--------------+------+--------------+
//   |  1  |       | from 8 tokens|      |   address    |    1 in the top field is the 128-byte swizzle.
//   |     |       | to the next 8|      |              |
//   +-----+-------+--------------+------+--------------+
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
constexpr int DESCRIPTOR_UNIT_BYTES = 16;

DEVICE u64 matrix_descriptor(const u8* inputs) {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
    constexpr u64 STRIDE = u64(SWIZZLE_BYTES / DESCRIPTOR_UNIT_BYTES) << 32;
    constexpr u32 ADDRESS_MASK = (1 << 18) - 1;
    return SWIZZLE_128_BYTES | STRIDE | ((shared_address(inputs) & ADDRESS_MASK) / DESCRIPTOR_UNIT_BYTES);
}

// Starts multiplying one stage, and waits for the previous stage. So `weights` must stay as they are until
// the next call returns. In each warp, `wgmma` lays out A and C as `mma` does.
DEVICE void multiply_stage(float (&sums)[ACCUMULATORS], const u32 (&weights)[PAIRS], const u8* inputs) {
    constexpr int K_STEP_UNITS = MMA_K * sizeof(bf16) / DESCRIPTOR_UNIT_BYTES;
    const u64 descriptor = matrix_descriptor(inputs);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < TILE_K_STEPS; step++) {
        const u32* a = weights + step * A_REGISTERS;
        asm volatile(WGMMA_INSTRUCTION
                     : WGMMA_ACCUMULATORS(sums)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor + step * K_STEP_UNITS));
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

DEVICE void wait_for_last_stage(float (&sums)[ACCUMULATORS]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : WGMMA_ACCUMULATORS(sums) : : "memory");
}

// A barrier for the consumers of all the blocks that split K. The producers have exited, or soon will.
DEVICE void sync_k_splits() {
    if (gridDim.z == 1) {
        sync_first_threads(CONSUMER_THREADS);
    } else {
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }
}

// The same place in the shared memory of another block of the cluster.
DEVICE const float* in_k_split(const float* own, int split) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(split));
    return own;
}
#endif
