// Takes a GEMM's sums from the accumulators to the results.
//
// The sums are first transposed through shared memory, so that a thread can store neighbouring features. They
// become a row of BLOCK_FEATURES floats for each token. A gated matrix's rows are sorted on the way, so that
// one thread can read both some gates and what they multiply:
//
//   ungated   |     tile 0      |     tile 1      | ...                               | padding |
//   gated     | gates 0 | gates 1 | ...             |  up 0  |  up 1  | ...           | padding |
//
// Defines: those of gemm_tile.cuh; EPILOGUE_SWEEPS.
#ifndef GEMM_EPILOGUE_CUH
#define GEMM_EPILOGUE_CUH
#include "gemm_tile.cuh"

// The padding spreads the stores of a C fragment over all the banks.
constexpr int SUMS_PITCH = BLOCK_FEATURES + 4;

constexpr bool GATED = GATE != UNGATED;
// The results that a block gives for one token, and that one tile gives.
constexpr int BLOCK_RESULTS = GATED ? BLOCK_FEATURES / 2 : BLOCK_FEATURES;
constexpr int TILE_RESULTS = GATED ? HALF_ROWS : TILE_ROWS;

// What the epilogue must know of one token. Each consumer thread looks up one, and leaves it in shared
// memory, so that the block waits for global memory only once.
struct alignas(8) TokenInfo {
    int item;
    float rescale;

    DEVICE static TokenInfo look_up(const GemmArgs& args, const TokenTile& tokens) {
        static_assert(TILE_TOKENS <= CONSUMER_THREADS);
        const int position = tokens.first + min((int)threadIdx.x, tokens.count - 1);
        const int item = args.tiles.item_at(position);
        return {item, RESCALE ? args.rescales[FP8_INPUTS ? position : args.slots.row(item)] : 1.0f};
    }

    DEVICE void store(TokenInfo* infos) const {
        if (threadIdx.x < TILE_TOKENS) infos[threadIdx.x] = *this;
    }
};

// Starts bringing the block's part of the residual into the L2 cache, so that the epilogue need not wait for
// memory. THREADS neighbouring threads call this.
template <int THREADS>
DEVICE void prefetch_residual(const GemmArgs& args, const BlockTile& tile) {
    if (!RESIDUAL || GATED || STACK != ONE_MATRIX || blockIdx.z > 0) return;
    constexpr int LINE_FEATURES = 128 / sizeof(R);
    constexpr int TOKEN_LINES = ceil_div(BLOCK_FEATURES, LINE_FEATURES);
#pragma unroll 1
    for (int line = threadIdx.x % THREADS; line < tile.tokens.count * TOKEN_LINES; line += THREADS) {
        const int feature = tile.feature_tile * BLOCK_FEATURES + line % TOKEN_LINES * LINE_FEATURES;
        const R* address = args.epilogue.residual[tile.tokens.first + line / TOKEN_LINES] + feature;
        if (feature < args.epilogue.features) asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
    }
}

// Stores a warp's sums for one of the block's rows of tiles.
DEVICE void store_sums(const float* fragments, int tile_row, float* to) {
    constexpr int HALF_OFFSET = GATED ? BLOCK_RESULTS : HALF_ROWS;
    float* own = to + tile_row * TILE_RESULTS + fragment_row(lane_id(), 0);
#pragma unroll
    for (int i = 0; i < accumulators(PASS_TOKENS); i++) {
        const int token = MMA_N * (i / C_REGISTERS) + c_column(lane_id(), i);
        own[token * SUMS_PITCH + c_half(i % C_REGISTERS) * HALF_OFFSET] = fragments[i];
    }
}

// Four neighbouring results of one token.
struct ThreadResults {
    static constexpr int COUNT = 4;
    typedef Pack<float, COUNT> Vector;

    OutputFragment<COUNT> output, up_output;
    float rescale;
    float sums[COUNT] = {}, ups[COUNT] = {};

    // Starts the loads from global memory. `result` is the first one's place among the block's.
    DEVICE void load(const GemmArgs& args, const BlockTile& tile, TokenInfo token, int result, bool exists) {
        const int in_block = result / TILE_RESULTS * TILE_ROWS + result % TILE_RESULTS;
        const int feature = tile.feature_tile * BLOCK_FEATURES + in_block;
        Place place = {args.slots.row(token.item), args.slots.slot(token.item), tile.tokens.matrix, feature,
                       exists};
        output.load(args.epilogue, place);
        place.feature += HALF_ROWS;
        if (GATED) up_output.load(args.epilogue, place);
        rescale = token.rescale;
    }

    // Adds the sums of one part of K.
    DEVICE void add(const float* from, bool is_first) {
        const Vector part = *(const Vector*)from;
        const Vector up_part = GATED ? *(const Vector*)(from + BLOCK_RESULTS) : Vector{};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            sums[i] = is_first ? part.at[i] : sums[i] + part.at[i];
            ups[i] = is_first ? up_part.at[i] : ups[i] + up_part.at[i];
        }
    }

    DEVICE void store(const GemmArgs& args) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            sums[i] = true_sum(sums[i]);
            ups[i] = true_sum(ups[i]);
        }
        output.rescale_and_add_bias(sums, rescale);
        if (GATED) up_output.rescale_and_add_bias(ups, rescale);
        output.finish(args.epilogue, sums, ups);
    }
};

// Adds up the `k_parts` parts of K, whose sums are at `sums_of(part)`, and applies the epilogue to `count`
// tokens.
//
// The block covers a few tokens in a sweep, and does several sweeps together so that their loads overlap. If
// `blocks` blocks have the same tokens, they take the sweeps in turn.
template <class SumsOf>
DEVICE void run_epilogue(const GemmArgs& args, const BlockTile& tile, const TokenInfo* infos, int count,
                         int blocks, int k_parts, SumsOf sums_of) {
    constexpr int TOKEN_THREADS = BLOCK_RESULTS / ThreadResults::COUNT;
    constexpr int SWEEP_TOKENS = CONSUMER_THREADS / TOKEN_THREADS;
    constexpr int SWEEPS =
        EPILOGUE_SWEEPS * SWEEP_TOKENS <= PASS_TOKENS ? EPILOGUE_SWEEPS : ceil_div(PASS_TOKENS, SWEEP_TOKENS);
    const int result = threadIdx.x % TOKEN_THREADS * ThreadResults::COUNT;
    const int sweep_stride = SWEEP_TOKENS * blocks;

#pragma unroll 1
    for (int first = SWEEP_TOKENS * blockIdx.z; first < count; first += SWEEPS * sweep_stride) {
        const auto token_of = [&](int sweep) {
            return first + sweep * sweep_stride + (int)(threadIdx.x / TOKEN_THREADS);
        };
        // A thread with no token of its own still takes part in shuffles, so it reads the last one.
        const auto source_of = [&](int sweep) { return min(token_of(sweep), count - 1); };

        ThreadResults results[SWEEPS];
#pragma unroll
        for (int sweep = 0; sweep < SWEEPS; sweep++) {
            results[sweep].load(args, tile, infos[source_of(sweep)], result, token_of(sweep) < count);
        }
        const auto add_part = [&](int part, bool is_first) {
#pragma unroll
            for (int sweep = 0; sweep < SWEEPS; sweep++) {
                // Reading another block's memory is too slow to do for nothing.
                if (blocks > 1 && token_of(sweep) >= count) continue;
                results[sweep].add(sums_of(part) + source_of(sweep) * SUMS_PITCH + result, is_first);
            }
        };
        add_part(0, true);
#pragma unroll 1
        for (int part = 1; part < k_parts; part++) {
            add_part(part, false);
        }
#pragma unroll
        for (int sweep = 0; sweep < SWEEPS; sweep++) {
            results[sweep].store(args);
        }
    }
}

DEVICE void sync_consumers() {
    barrier_sync<0, CONSUMER_THREADS>();
}

// The epilogue's shared memory: each slice's sums for PASS_TOKENS tokens, and what it must know of every
// token.
struct Staging {
    float sums[K_SLICES][PASS_TOKENS * SUMS_PITCH];
    TokenInfo infos[TILE_TOKENS];
};

// The whole epilogue of a block that has all of K. `staging` may overlap the stages.
DEVICE void store_results(const GemmArgs& args, const BlockTile& tile, TokenInfo info,
                          const WarpSums& fragments, Staging& staging) {
#pragma unroll
    for (int first = 0; first < TILE_TOKENS; first += PASS_TOKENS) {
        if (first > 0 && first >= tile.tokens.count) return;
        sync_consumers();
#pragma unroll
        for (int row = 0; row < WARP_TILES; row++) {
            store_sums(fragments[row] + accumulators(first), warp_in_slice() * WARP_TILES + row,
                       staging.sums[slice_id()]);
        }
        if (first == 0) info.store(staging.infos);
        sync_consumers();
        run_epilogue(args, tile, staging.infos + first, min(PASS_TOKENS, tile.tokens.count - first), 1,
                     K_SLICES, [&](int slice) { return staging.sums[slice]; });
    }
}
#endif
