// A warp-specialized matmul for many rows, on Hopper. Two producer warps fill a ring with weights and inputs
// through the TMA, and each consumer warpgroup multiplies 64 weight rows by all the block's tokens.
//
// A cluster of blocks along the grid's z may split K, and reduce their sums through distributed shared
// memory.
//
// Two GEMMs of the same inputs can run at once. The first lets the second start as soon as those inputs
// exist, and the second waits for the first only before it ends, so that the kernel after it has waited for
// both.
//
// A short GEMM with adapters runs beside shrink.cu in the same way, and waits for it only after its main
// loop.
//
// Defines: those of the headers below; BESIDE_SHRINK; FIRST_OF_PAIR and SECOND_OF_PAIR; BLOCK_THREADS and
// BLOCKS_PER_SM; MAP_ROWS_PER_TILE; REBALANCE_REGISTERS, if idle warps pad the producers to a warpgroup,
// whose registers go to the consumers.
#define MAX_STAGES STAGES
#include "gemm_adapters.cuh"
#include "gemm_epilogue.cuh"
#if FP8_INPUTS
#include "gemm_fp8.cuh"
#else
#include "gemm_bf16.cuh"
#endif

static_assert(WARP_TILES == 1 && K_SLICES == 1);

// The driver's CUtensorMap.
struct alignas(64) TensorMap {
    HOST_FIELDS(TensorMap);
};

HOST_STRUCT(GemmMaps);

enum ProducerWarp { WEIGHT_PRODUCER_WARP = CONSUMER_WARPS, INPUT_PRODUCER_WARP };

// The accumulators of the largest tiles fit only if the producers give up most of their registers. A thread
// of each warpgroup has 512 between them.
constexpr bool TWO_CONSUMERS = CONSUMER_WARPS == 8;
constexpr int PRODUCER_REGISTERS = TWO_CONSUMERS ? 40 : 32;
constexpr int CONSUMER_REGISTERS = TWO_CONSUMERS ? 232 : 160;

// Calls `load(stage, k_tile)` for each of the block's K tiles, as soon as there is room for it.
template <class Load>
DEVICE void produce(Ring& ring, const BlockTile& tile, Load load) {
    RingCursor cursor;
#pragma unroll 1
    for (int i = 0; i < tile.k_tile_count; i++) {
        ring.wait_empty(cursor);
        load(cursor.stage, tile.first_k_tile + i);
        cursor.advance(STAGES);
    }
}

DEVICE void produce_weights(const GemmMaps& maps, Ring& ring, Stages stages, const BlockTile& tile) {
    // No kernel writes the weights, so their copies start while the previous kernel still runs.
    produce(ring, tile, [&](int stage, int k_tile) {
        // A tile can be wider than a box of the tensor map, which then sees it as several rows. The windows
        // of twins overlap, so the map sees a whole row of those as one.
        const int offset = TWO_LEVELS ? window_offset(k_tile) / sizeof(u64) : 0;
        const int col = TWO_LEVELS ? 0 : k_tile * K_TILE_CHUNKS * MAP_ROWS_PER_TILE;
        ring.fill_from_map(WEIGHTS, stage, stages.weights(stage, 0), &maps.weights,
                           {offset, col, tile.first_tile_row}, STAGE_WEIGHT_BYTES);
    });
}

DEVICE void produce_inputs(const GemmArgs& args, const GemmMaps& maps, Ring& ring, Stages stages,
                           const BlockTile& tile) {
    // Any earlier, and the weights would push the residual out of the cache again.
    constexpr int PREFETCH_K_TILES = 20;
    const int prefetch_k_tile = tile.first_k_tile + max(tile.k_tile_count - PREFETCH_K_TILES, 0);
    const TensorMap* map = tile.is_half() ? &maps.half_inputs : &maps.inputs;
    const int bytes = tile.is_half() ? STAGE_INPUT_BYTES / 2 : STAGE_INPUT_BYTES;
    asm volatile("prefetch.tensormap [%0];" : : "l"(map) : "memory");
    if (BESIDE_SHRINK) {
        while (!args.adapters.inputs_exist()) {
        }
    } else if (!SECOND_OF_PAIR) {
        await_inputs();
    }
    if (FIRST_OF_PAIR) start_next_kernel();
    produce(ring, tile, [&](int stage, int k_tile) {
        ring.fill_from_map(INPUTS, stage, stages.inputs(stage), map, {0, k_tile, tile.tokens.first}, bytes);
        if (k_tile == prefetch_k_tile) prefetch_residual<WARP_SIZE>(args, tile);
    });
    if (SECOND_OF_PAIR) await_inputs();
    start_next_kernel();
}

DEVICE void run_producers(const GemmArgs& args, const GemmMaps& maps, Ring& ring, Stages stages,
                          const BlockTile& tile) {
    if constexpr (REBALANCE_REGISTERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(PRODUCER_REGISTERS));
    }
    if (uniform_warp_id() == WEIGHT_PRODUCER_WARP) {
        produce_weights(maps, ring, stages, tile);
    } else if (uniform_warp_id() == INPUT_PRODUCER_WARP) {
        produce_inputs(args, maps, ring, stages, tile);
    }
}

// A barrier for the consumers of all the blocks of a cluster. The producers have exited, or soon will.
DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
DEVICE const float* in_block(const float* own, int block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
}

// The epilogue of a cluster that splits K. Its sums take one pass.
DEVICE void reduce_and_store(const GemmArgs& args, const BlockTile& tile, TokenInfo info,
                             const WarpSums& fragments, Staging& staging) {
    sync_consumers();
    store_sums(fragments[0], warp_id(), staging.sums[0]);
    info.store(staging.infos);
    sync_cluster();
    run_epilogue(args, tile, staging.infos, tile.tokens.count, gridDim.z, gridDim.z,
                 [&](int block) { return in_block(staging.sums[0], block); });
    // A block's shared memory goes when it exits, and the others may still be reading it.
    sync_cluster();
}

DEVICE void run_consumers(const GemmArgs& args, Ring& ring, Stages stages, const BlockTile& tile) {
    if constexpr (REBALANCE_REGISTERS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(CONSUMER_REGISTERS));
    }
    const WarpAdapters adapters(args, tile);
    WarpSums sums = {};
    if (BESIDE_SHRINK) main_loop(ring, stages, tile, sums[0]);
    if (!SECOND_OF_PAIR) await_inputs();
    const TokenInfo info = TokenInfo::look_up(args, tile.tokens);
    if constexpr (BESIDE_SHRINK) {
        adapters.add_to(sums);
    } else {
        adapters.expand(sums);
        main_loop(ring, stages, tile, sums[0]);
    }

    Staging& staging = *(Staging*)stages.start;
    if (gridDim.z > 1) {
        reduce_and_store(args, tile, info, sums, staging);
    } else {
        store_results(args, tile, info, sums, staging);
    }
}

KERNEL(BLOCK_THREADS, BLOCKS_PER_SM) gemm(const GemmArgs args, const __grid_constant__ GemmMaps maps) {
    DYNAMIC_SHARED(shared);
    __shared__ Ring ring;
    ring.init(CONSUMER_WARPS, 1);
    // The hardware swizzles by address, so the stages must start where its pattern does.
    const Stages stages = {shared + (0u - shared_address(shared)) % SWIZZLE_BYTES};

    // The token tiles of a stack come from `sort_items`.
    if (STACK != ONE_MATRIX) await_inputs();
    const BlockTile tile(args);
    if (tile.tokens.count <= 0) return;

    if (uniform_warp_id() >= CONSUMER_WARPS) {
        run_producers(args, maps, ring, stages, tile);
    } else {
        run_consumers(args, ring, stages, tile);
    }
}
