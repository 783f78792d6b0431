// What adapters add to a GEMM's sums. Most GEMMs start their sums with it, while their first inputs are still
// on their way.
//
// A warp takes the tile's tokens 32 at a time, with one token's adapter in each lane. For every adapter among
// them, it multiplies that adapter's up factor by their shrunk inputs, with zeros in place of the other
// tokens'. So the tokens need not be sorted. Where K is split, the parts share the adapters out.
//
// Defines: those of gemm_tile.cuh.
#ifndef GEMM_ADAPTERS_CUH
#define GEMM_ADAPTERS_CUH
#include "gemm_tile.cuh"

struct WarpAdapters {
    static constexpr int RUN_TOKENS = TILE_TOKENS < WARP_SIZE ? TILE_TOKENS : WARP_SIZE;
    static constexpr int RUNS = TILE_TOKENS / RUN_TOKENS, RUN_FRAGMENTS = RUN_TOKENS / MMA_N;
    // The halves of a gated tile belong to different parts.
    static constexpr int TILE_PARTS = GATE == UNGATED ? 1 : 2;
    // The loads of this many adapters' factors overlap.
    static constexpr int BATCH = RUNS == 1 ? 4 : 2;
    // A lane has four neighbouring ranks of each `mma`, which doesn't mind their order if both operands
    // agree.
    static constexpr int STEP_RANKS = MMA_K / QUAD_LANES, LANE_RANKS = ADAPTER_RANK / QUAD_LANES;
    typedef uint2 RunInputs[RUN_FRAGMENTS][TILE_PARTS];

    const GemmArgs& args;
    const BlockTile& tile;
    u32 ids[RUNS];

    // This reads nothing that an earlier kernel writes.
    DEVICE WarpAdapters(const GemmArgs& args, const BlockTile& tile) : args(args), tile(tile) {
        if (!ADAPTED) return;
        const u32 k_parts = gridDim.z * K_SLICES, k_part = blockIdx.z * K_SLICES + slice_id();
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const int token = run * RUN_TOKENS + lane_id();
            const bool exists = lane_id() < RUN_TOKENS && token < tile.tokens.count;
            ids[run] = exists ? args.adapters.ids[tile.tokens.first + token] : NO_ADAPTER;
        }
#pragma unroll
        for (u32& id : ids) {
            // The number of parts is a power of two.
            if ((id & (k_parts - 1)) != k_part) id = NO_ADAPTER;
            args.adapters.prefetch_up<WARP_TILES * TILE_ROWS>(id, first_feature(0), args.epilogue.features);
        }
    }

    // `sums` must be zeros.
    DEVICE void expand(WarpSums& sums) const {
        if (!ADAPTED) return;
#pragma unroll
        for (int tile_row = 0; tile_row < WARP_TILES; tile_row++) {
            expand_tile(first_feature(tile_row), sums[tile_row]);
#pragma unroll
            for (float& sum : sums[tile_row]) {
                sum *= power_of_two(WEIGHT_EXPONENT);
            }
        }
    }

    // The same for sums that are finished. It takes registers for a second set.
    DEVICE void add_to(WarpSums& sums) const {
        WarpSums changes = {};
        expand(changes);
#pragma unroll
        for (int i = 0; i < WARP_TILES * ACCUMULATORS; i++) {
            sums[i / ACCUMULATORS][i % ACCUMULATORS] += changes[i / ACCUMULATORS][i % ACCUMULATORS];
        }
    }

private:
    DEVICE int first_feature(int tile_row) const {
        return tile.feature_tile * BLOCK_FEATURES + (warp_in_slice() * WARP_TILES + tile_row) * TILE_ROWS;
    }

    DEVICE static uint2 own_ranks(const bf16* ranks, int step) {
        return *(const uint2*)(ranks + lane_id() % QUAD_LANES * LANE_RANKS + step * STEP_RANKS);
    }

    DEVICE void load_inputs(int feature, int run, int step, RunInputs& inputs) const {
#pragma unroll
        for (int n = 0; n < RUN_FRAGMENTS; n++) {
            const int token =
                min(run * RUN_TOKENS + n * MMA_N + lane_id() / QUAD_LANES, tile.tokens.count - 1);
#pragma unroll
            for (int part = 0; part < TILE_PARTS; part++) {
                const int row = tile.tokens.first + token;
                inputs[n][part] =
                    own_ranks(args.adapters.shrunk_input(row, feature + part * HALF_ROWS), step);
            }
        }
    }

    DEVICE void expand_tile(int feature, float* sums) const {
        // The first step's loads all overlap, and leave the later steps' values in the L1 cache.
        RunInputs inputs[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            load_inputs(feature, run, 0, inputs[run]);
        }
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
#pragma unroll 1
            for (int step = 0; step < ADAPTER_RANK / MMA_K; step++) {
                if (step > 0) load_inputs(feature, run, step, inputs[run]);
                expand_run(feature, step, ids[run], inputs[run], sums + accumulators(run * RUN_TOKENS));
            }
        }
    }

    DEVICE void expand_run(int feature, int step, u32 id, const RunInputs& inputs, float* sums) const {
        u32 pending = __ballot_sync(ALL_LANES, id != NO_ADAPTER);
        while (pending) {
            u32 members[BATCH];
            uint2 factors[BATCH][2];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const u32 adapter = __shfl_sync(ALL_LANES, id, __ffs(pending) - 1);
                members[i] = __ballot_sync(ALL_LANES, id == adapter) & pending;
                pending &= ~members[i];
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const int own_feature = feature + fragment_row(lane_id(), half);
                    const bf16* row = args.adapters.up_row(adapter, own_feature, args.epilogue.features);
                    factors[i][half] = members[i] ? own_ranks(row, step) : uint2{};
                }
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (members[i]) multiply(factors[i], members[i], inputs, sums);
            }
        }
    }

    // Adds one adapter's share, for the tokens that are its `members`.
    DEVICE static void multiply(const uint2 (&factor)[2], u32 members, const RunInputs& inputs, float* sums) {
#pragma unroll
        for (int part = 0; part < TILE_PARTS; part++) {
            const uint2 upper = part == 0 ? factor[0] : uint2{};
            const uint2 lower = part == TILE_PARTS - 1 ? factor[1] : uint2{};
            const u32 a[A_REGISTERS] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
            for (int n = 0; n < RUN_FRAGMENTS; n++) {
                const bool is_member = members >> (n * MMA_N + lane_id() / QUAD_LANES) & 1;
                const u32 b[B_REGISTERS] = {is_member ? inputs[n][part].x : 0,
                                            is_member ? inputs[n][part].y : 0};
                mma(sums + n * C_REGISTERS, a, b);
            }
        }
    }
};
#endif
