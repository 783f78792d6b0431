// The main loop of gemm_hopper.cu for FP8 inputs, which quantize_inputs.cu makes.
//
// Hopper adds FP8 products with only about 14 bits of precision. So the tensor cores sum just one
// quantization group at a time, and that sum is promoted: multiplied by the weights' scale, and added to the
// total in f32. The inputs' scales are left to the epilogue.
//
// The DeepSeek-V3 report describes promotion: https://arxiv.org/abs/2412.19437
//
// Defines: those of wgmma.cuh and ring.cuh; SCALE_GROUP, the columns that share a scale, which may span two
// tiles.
#ifndef GEMM_FP8_CUH
#define GEMM_FP8_CUH
#include "ring.cuh"
#include "wgmma.cuh"

constexpr int GROUP_STEPS = SCALE_GROUP / WGMMA_K_BYTES;
constexpr int K_TILE_GROUPS = K_TILE_STEPS / GROUP_STEPS;
static_assert(CODE == E4M3 && K_TILE_GROUPS * SCALE_GROUP == K_TILE_CHUNKS * TILE_COLS);

// A lane's share of one K tile of the weights, as it is stored.
struct StoredWeights {
    Codes codes[K_TILE_CHUNKS];
    Scales scales[K_TILE_GROUPS];

    DEVICE void load(const u8* tiles) {
#pragma unroll
        for (int chunk = 0; chunk < K_TILE_CHUNKS; chunk++) {
            codes[chunk].load(Tile::in_run(tiles, chunk), lane_id());
        }
#pragma unroll
        for (int group = 0; group < K_TILE_GROUPS; group++) {
            const int col = group * SCALE_GROUP;
            scales[group] =
                *scales_at(Tile::in_run(tiles, col / TILE_COLS), lane_id(), col % TILE_COLS / GROUP);
        }
    }
};

// The same as A fragments and scales.
//
// A register of an FP8 fragment has four columns of one row, where a stored word has two columns of each of
// two rows. So two words make two registers. Below, c = 2 * (lane % 4), and the bytes start from the lowest:
//
//   word 0   | upper c   | lower c   | upper c+1 | lower c+1 |      a[0]   upper row:  c, c+1, c+8, c+9
//   word 1   | upper c+8 | lower c+8 | upper c+9 | lower c+9 |      a[1]   lower row:  c, c+1, c+8, c+9
//
// The tensor cores take those four for neighbours. That does no harm, since the inputs are in the same order.
struct WeightFragments {
    u32 registers[K_TILE_STEPS * A_REGISTERS];
    float scales[K_TILE_GROUPS][2];

    DEVICE explicit WeightFragments(StoredWeights& stored) {
        constexpr u32 EVEN_BYTES = 0x6420, ODD_BYTES = 0x7531;
#pragma unroll
        for (int i = 0; i < K_TILE_STEPS * A_REGISTERS; i += 2) {
            Codes& codes = stored.codes[i / BITS];
            registers[i] = __byte_perm(codes.word(i % BITS), codes.word(i % BITS + 1), EVEN_BYTES);
            registers[i + 1] = __byte_perm(codes.word(i % BITS), codes.word(i % BITS + 1), ODD_BYTES);
            // This keeps the compiler from moving them past the fence, for which it would add more fences.
            asm volatile("" : "+r"(registers[i]), "+r"(registers[i + 1]));
        }
#pragma unroll
        for (int group = 0; group < K_TILE_GROUPS; group++) {
            scales[group][0] = scale_of(stored.scales[group], 0);
            scales[group][1] = scale_of(stored.scales[group], 1);
        }
    }

    DEVICE const u32* at(int step) const {
        return registers + step * A_REGISTERS;
    }
};

// Left to themselves, the warpgroups share the tensor cores evenly, finish together, and leave them idle
// while they all promote. So they start their groups in a fixed order, as in the ping-pong scheduling of
// FlashAttention-3:
//
//   warpgroup 0   | multiply | promote  | multiply | promote  |
//   warpgroup 1              | multiply | promote  | multiply |
//
// https://arxiv.org/abs/2407.08608
struct PingPong {
    static constexpr int WARPGROUP_THREADS = 4 * WARP_SIZE;
    static constexpr int WARPGROUPS = CONSUMER_THREADS / WARPGROUP_THREADS;
    // Named barriers, at each of which one warpgroup waits for the one before it.
    int own, next;

    DEVICE PingPong() {
        const int warpgroup = uniform_warp_id() * WARP_SIZE / WARPGROUP_THREADS;
        own = 1 + warpgroup;
        next = 1 + (warpgroup + 1) % WARPGROUPS;
        if (warpgroup == WARPGROUPS - 1) let_next_start();
    }

    DEVICE void wait() const {
        if (WARPGROUPS == 1) return;
        // The branch is never taken. It keeps the compiler from putting the promotion off until after the
        // wait.
        asm volatile(
            "{ .reg .pred never; setp.eq.s32 never, %0, 0; again: bar.sync %0, %1; @never bra.uni again; }"
            :
            : "r"(own), "n"(2 * WARPGROUP_THREADS)
            : "memory");
    }

    DEVICE void let_next_start() const {
        if (WARPGROUPS > 1)
            asm volatile("bar.arrive %0, %1;" : : "r"(next), "n"(2 * WARPGROUP_THREADS) : "memory");
    }
};

// There are registers for the group sums of only WGMMA_TOKENS tokens, so a wider tile takes several turns.
constexpr int GROUP_ACCUMULATORS = accumulators(WGMMA_TOKENS);

DEVICE void start_group(float* group_sums, const WeightFragments& weights, MatrixDescriptor inputs, int group,
                        int first_token, const PingPong& order) {
    const int first_step = group * GROUP_STEPS;
    order.wait();
    wgmma_fence();
    wgmma<false>(group_sums, weights.at(first_step), inputs.at(first_token, first_step));
#pragma unroll
    for (int step = 1; step < GROUP_STEPS; step++) {
        wgmma(group_sums, weights.at(first_step + step), inputs.at(first_token, first_step + step));
    }
    wgmma_commit();
    order.let_next_start();
}

DEVICE void promote(float* sums, const float* group_sums, const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < GROUP_ACCUMULATORS; i++) {
        sums[i] = fmaf(scales[c_half(i % C_REGISTERS)], group_sums[i], sums[i]);
    }
}

// Multiplies the first TOKENS tokens.
template <int TOKENS>
DEVICE void multiply_tokens(Ring& ring, Stages stages, int k_tile_count, float (&sums)[ACCUMULATORS]) {
    constexpr int GROUP_TURNS = TOKENS / WGMMA_TOKENS;
    constexpr int TURNS = K_TILE_GROUPS * GROUP_TURNS;
    const PingPong order;
    float group_sums[GROUP_ACCUMULATORS] = {};
    StoredWeights stored;
    RingCursor cursor;
    ring.wait_full(cursor);
    stored.load(stages.weights(cursor.stage, warp_id()));

#pragma unroll 1
    for (int remaining = k_tile_count; remaining > 0; remaining--) {
        const int stage = cursor.stage;
        const WeightFragments weights(stored);
        const MatrixDescriptor inputs = MatrixDescriptor::of(stages.inputs(stage));
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const int group = turn / GROUP_TURNS;
            const int first_token = turn % GROUP_TURNS * WGMMA_TOKENS;
            const bool is_last = turn == TURNS - 1;
            start_group(group_sums, weights, inputs, group, first_token, order);
            // The wait for the next stage hides behind the last multiplication, and its load behind the last
            // promotion. The final stage is simply loaded twice.
            if (is_last) {
                if (remaining > 1) cursor.advance(STAGES);
                ring.wait_full(cursor);
            }
            wgmma_wait(group_sums);
            if (is_last) {
                stored.load(stages.weights(cursor.stage, warp_id()));
                ring.release(stage);
            }
            promote(sums + accumulators(first_token), group_sums, weights.scales[group]);
        }
    }
}

DEVICE void main_loop(Ring& ring, Stages stages, const BlockTile& tile, float (&sums)[ACCUMULATORS]) {
    if constexpr (HALF_TILES) {
        if (tile.is_half()) return multiply_tokens<WGMMA_TOKENS>(ring, stages, tile.k_tile_count, sums);
    }
    multiply_tokens<TILE_TOKENS>(ring, stages, tile.k_tile_count, sums);
}
#endif
