// A warp-specialized matmul for many rows. A block multiplies 64 weight rows for each of its consumer
// warpgroups by a tile of TILE_TOKENS inputs.
//
// The weights are the A operand, which the tensor cores can take from registers. So they are dequantized on
// their way there and are never stored as bf16, as in CUTLASS's mixed-input GEMM
// (https://github.com/NVIDIA/cutlass/tree/main/examples/55_hopper_mixed_dtype_gemm). Two producer warps fill
// a ring with weights and inputs.
//
// On Hopper, a cluster of blocks along the grid's z may split K, and reduce their sums through distributed
// shared memory.
//
// Defines: those of matmul.cuh and ring.cuh; WARPGROUPS, TILE_TOKENS, BLOCK_THREADS and BLOCKS_PER_SM;
// REBALANCE_REGISTERS, if idle warps pad the producers to a warpgroup, whose registers go to the consumers.
#if HOPPER
#include "gemm_hopper.cuh"
#else
#include "gemm_ampere.cuh"
#endif

enum ProducerWarp { WEIGHT_PRODUCER_WARP = CONSUMER_WARPS, INPUT_PRODUCER_WARP };

// The accumulators of the widest tiles fit only if the producers give up most of their registers.
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

// After the main loop the block's sums take the ring's place, as a row of BLOCK_FEATURES floats for each
// token. The padding spreads the stores of a C fragment over all the banks.
constexpr int SUMS_PITCH = BLOCK_FEATURES + 4;

// Calls `load(stage, chunk)` for each of the block's chunks, as soon as there is room for it.
template <class Load>
DEVICE void produce(Ring& ring, Stages stages, const BlockTile& tile, Load load) {
    RingCursor cursor;
#pragma unroll 1
    for (int i = 0; i < tile.chunk_count; i++) {
        ring.wait_empty(cursor);
        load(cursor.stage, tile.first_chunk + i);
        cursor.advance(stages.count);
    }
}

DEVICE void main_loop(Ring& ring, Stages stages, int chunk_count, float (&sums)[ACCUMULATORS]) {
    RingCursor cursor;
    int previous_stage = -1;
    const auto consume_stage = [&](u32(&weights)[PAIRS]) {
        ring.wait_full(cursor);
        dequantize(stages.weights(cursor.stage) + warp_id() * TILE_BYTES, weights);
        multiply_stage(sums, weights, stages.inputs(cursor.stage));
        if (previous_stage >= 0) ring.release(previous_stage);
        previous_stage = cursor.stage;
        cursor.advance(stages.count);
    };

    // With two sets of fragments, one stage is dequantized while the previous one is multiplied.
    u32 even_weights[PAIRS], odd_weights[PAIRS];
    for (int i = 0; i + 1 < chunk_count; i += 2) {
        consume_stage(even_weights);
        consume_stage(odd_weights);
    }
    if (chunk_count % 2) consume_stage(even_weights);
    wait_for_last_stage(sums);
}

// Transposes the accumulators through shared memory, so that the epilogue can store neighbouring features.
DEVICE void store_sums(const float (&sums)[ACCUMULATORS], float* to) {
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i++) {
        const int token = MMA_N * (i / C_REGISTERS) + c_column(lane_id(), i);
        const int row = fragment_row(lane_id(), c_half(i % C_REGISTERS));
        to[token * SUMS_PITCH + warp_id() * TILE_ROWS + row] = sums[i];
    }
}

// Reduces the sums of the K splits, and applies the epilogue. A thread takes four neighbouring features, so
// the block covers eight tokens in a sweep. The blocks of a cluster take the sweeps in turn.
DEVICE void run_epilogue(const GemmArgs& args, const TokenTile& tokens, const float* sums) {
    constexpr int THREAD_FEATURES = 4;
    constexpr int TOKEN_THREADS = BLOCK_FEATURES / THREAD_FEATURES;
    constexpr int SWEEP_TOKENS = CONSUMER_THREADS / TOKEN_THREADS;
    // Several sweeps are done together, so that their loads overlap.
    constexpr int SWEEPS = TILE_TOKENS >= 64 ? 4 : 2;
    typedef Pack<float, THREAD_FEATURES> Vector;

    const int feature_in_block = threadIdx.x % TOKEN_THREADS * THREAD_FEATURES;
    const int sweep_stride = SWEEP_TOKENS * gridDim.z;
    for (int first = SWEEP_TOKENS * blockIdx.z; first < tokens.count; first += SWEEPS * sweep_stride) {
        const auto token_of = [&](int sweep) {
            return first + sweep * sweep_stride + (int)threadIdx.x / TOKEN_THREADS;
        };

        OutputFragment<THREAD_FEATURES> outputs[SWEEPS];
        float rescales[SWEEPS];
#pragma unroll
        for (int sweep = 0; sweep < SWEEPS; sweep++) {
            const int item = args.tiles.item_at(tokens.first + min(token_of(sweep), tokens.count - 1));
            const int row = args.slots.row(item);
            const int feature = blockIdx.y * BLOCK_FEATURES + feature_in_block;
            const bool exists = token_of(sweep) < tokens.count;
            outputs[sweep].load(args.epilogue, {row, args.slots.slot(item), tokens.matrix, feature, exists});
            rescales[sweep] = RESCALE ? args.rescales[row] : 1.0f;
        }

        float totals[SWEEPS][THREAD_FEATURES] = {};
        for (int split = 0; split < gridDim.z; split++) {
            const float* split_sums = gridDim.z == 1 ? sums : in_k_split(sums, split);
#pragma unroll
            for (int sweep = 0; sweep < SWEEPS; sweep++) {
                const int token = min(token_of(sweep), TILE_TOKENS - 1);
                const Vector partial = *(const Vector*)(split_sums + token * SUMS_PITCH + feature_in_block);
#pragma unroll
                for (int i = 0; i < THREAD_FEATURES; i++) {
                    totals[sweep][i] += partial.at[i];
                }
            }
        }

#pragma unroll
        for (int sweep = 0; sweep < SWEEPS; sweep++) {
            outputs[sweep].store(args.epilogue, totals[sweep], rescales[sweep]);
        }
    }
}

DEVICE void run_producers(Sources sources, Ring& ring, Stages stages, const BlockTile& tile) {
    if constexpr (REBALANCE_REGISTERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(PRODUCER_REGISTERS));
    }
    if (uniform_warp_id() == WEIGHT_PRODUCER_WARP) {
        // No kernel writes the weights, so their copies start while the previous kernel still runs.
        produce(ring, stages, tile, [&](int stage, int chunk) {
            sources.load_weights(ring, stage, stages.weights(stage), tile, chunk);
        });
    } else if (uniform_warp_id() == INPUT_PRODUCER_WARP) {
        await_inputs();
        produce(ring, stages, tile, [&](int stage, int chunk) {
            sources.load_inputs(ring, stage, stages.inputs(stage), tile, chunk);
        });
        start_next_kernel();
    }
}

DEVICE void run_consumers(const GemmArgs& args, Ring& ring, Stages stages, const BlockTile& tile) {
    if constexpr (REBALANCE_REGISTERS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(CONSUMER_REGISTERS));
    }
    float sums[ACCUMULATORS] = {};
    main_loop(ring, stages, tile.chunk_count, sums);

    // Other warps may still be reading the stages that the sums will overwrite.
    sync_first_threads(CONSUMER_THREADS);
    store_sums(sums, (float*)stages.start);
    await_inputs();
    sync_k_splits();
    run_epilogue(args, tile.tokens, (const float*)stages.start);
    // A block's shared memory goes when it exits, and the others may still be reading it.
    if (gridDim.z > 1) sync_k_splits();
}

// The grid's x is the token tile, its y the run of BLOCK_FEATURES weight rows, and its z the split of K.
DEVICE void run_block(const GemmArgs& args, Sources sources) {
    DYNAMIC_SHARED(shared);
    __shared__ Ring ring;
    ring.init(CONSUMER_WARPS);
    // The hardware swizzles by address, so the stages must start where its pattern does.
    const u32 padding = (0u - shared_address(shared)) % SWIZZLE_BYTES;
    const Stages stages = {shared + padding, args.stage_count};

    // The token tiles of a stack come from `sort_items`.
    if (STACK != ONE_MATRIX) await_inputs();
    BlockTile tile;
    tile.tokens = args.tiles.at(blockIdx.x, TILE_TOKENS);
    if (tile.tokens.count == 0) return;
    tile.first_tile_row = tile.tokens.matrix * args.w.tile_rows() + blockIdx.y * CONSUMER_WARPS;
    tile.first_chunk = args.w.chunks * blockIdx.z / gridDim.z;
    tile.chunk_count = args.w.chunks * (blockIdx.z + 1) / gridDim.z - tile.first_chunk;

    if (uniform_warp_id() >= CONSUMER_WARPS) {
        run_producers(sources, ring, stages, tile);
    } else {
        run_consumers(args, ring, stages, tile);
    }
}

#if HOPPER
KERNEL(BLOCK_THREADS, BLOCKS_PER_SM) gemm(const GemmArgs args, const __grid_constant__ GemmMaps maps) {
    run_block(args, Sources{maps});
}
#else
KERNEL(BLOCK_THREADS, BLOCKS_PER_SM) gemm(const GemmArgs args) {
    run_block(args, Sources{args});
}
#endif
