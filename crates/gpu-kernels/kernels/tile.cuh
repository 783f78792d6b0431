// The one layout of a weight matrix: tiles of 16 rows by 64 columns, one row of tiles after another. A tile's
// place along its row of tiles is its chunk.
//
// A tile is shared among a warp's lanes in the order in which matrix instructions take their first operand,
// so the tuned kernels never shuffle it. Each lane holds 16 pairs of neighbouring elements:
//
//                columns 0..8            8..16         56..64
//              +----+----+----+----+---------------+     +------
//     row 0    | L0 | L1 | L2 | L3 |               |     |             Ln is lane n. It holds two
//     row 1    | L4 | L5 | L6 | L7 |    pair 2     | ... | pair 14     neighbouring columns of each
//      ...     |       pair 0      |               |     |             square of 8 by 8.
//     row 7    | L28| L29| L30| L31|               |     |
//              +----+----+----+----+---------------+     +------
//     row 8    |                   |               |     |             Even pairs are in the upper
//      ...     |       pair 1      |    pair 3     | ... | pair 15     half of the tile, and odd
//     row 15   |                   |               |     |             pairs in the lower half.
//              +-------------------+---------------+     +------
//
// In memory a tile is its codes (see `Codes`) and then, if it is quantized, its scales (see `scales_at`).
//
// The operand of mma.m16n8k16:
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
// Marlin also stores its weights in that order: https://arxiv.org/abs/2408.11743
//
// Defines: CODE and BITS; GROUP, the columns of a tile that share a scale; SCALE, the type of a scale.
#ifndef TILE_CUH
#define TILE_CUH
#include "common.cuh"

enum Code { DENSE_F32, DENSE_F16, DENSE_BF16, AFFINE, E2M1, E4M3 };

constexpr int TILE_ROWS = HOST_TILE_ROWS, TILE_COLS = HOST_TILE_COLS;
// The pairs that one lane holds.
constexpr int PAIRS = TILE_ROWS * TILE_COLS / WARP_SIZE / 2;
constexpr bool QUANTIZED = CODE >= AFFINE;
constexpr int GROUPS = TILE_COLS / GROUP;

// The squares in the diagram above.
struct TileSquare {
    static constexpr int SIDE = 8;
    // The neighbouring lanes that share one of its rows.
    static constexpr int ROW_LANES = SIDE / 2;
};

// Zero for a pair in the tile's upper half, and one for a pair in its lower half.
DEVICE constexpr int pair_half(int pair) {
    return pair % 2;
}

DEVICE constexpr int pair_row(int lane, int pair) {
    return lane / TileSquare::ROW_LANES + TileSquare::SIDE * pair_half(pair);
}

// The column of the pair's first element.
DEVICE constexpr int pair_col(int lane, int pair) {
    return TileSquare::SIDE * (pair / 2) + 2 * (lane % TileSquare::ROW_LANES);
}

// A group's scale, and its bias if it has one, for a lane's upper row and then for its lower row.
constexpr int SCALE_FIELDS = CODE == AFFINE ? 2 : 1;
typedef Pack<SCALE, 2 * SCALE_FIELDS> Scales;

constexpr int CODE_BYTES = TILE_ROWS * TILE_COLS * BITS / 8;
constexpr int TILE_BYTES = CODE_BYTES + (QUANTIZED ? GROUPS * TileSquare::SIDE * sizeof(Scales) : 0);

// Codes of 3, 5 or 6 bits are kept as two planes, such as 4 low bits and 2 high ones, so that no code
// straddles a word.
constexpr int LOW_BITS = BITS == 3 ? 2 : (BITS == 5 || BITS == 6) ? 4 : BITS;
constexpr int HIGH_BITS = BITS - LOW_BITS;

struct TiledMatrix {
    HOST_FIELDS(TiledMatrix);

    // The rows of tiles in one matrix.
    DEVICE int tile_rows() const {
        return ceil_div(rows, TILE_ROWS);
    }

    DEVICE u8* tile(int tile_row, int chunk) const {
        return tiles + ((u64)tile_row * chunks + chunk) * TILE_BYTES;
    }
};

// One lane's share of a tile's codes, which is BITS words: those of the low plane, then those of the high
// one.
//
// A word keeps its pairs' first elements in its low half and their second elements in its high half, so one
// shift and one mask give a pair. With 4-bit codes, word 0 is:
//
//   bit 31                          16 15                           0
//     | pair 3 | pair 2 | pair 1 | pair 0 | pair 3 | pair 2 | pair 1 | pair 0 |
//     |          second elements          |           first elements          |
//
// In memory the lanes' words alternate in runs that are as wide as one load, so a warp's loads are coalesced:
//
//     | lane 0, run 0 | lane 1, run 0 | ... | lane 31, run 0 | lane 0, run 1 | ...
struct Codes {
    static constexpr int HALF_WORD_BITS = 16;
    static constexpr int RUN = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;
    typedef Pack<u32, RUN> Run;

    Run runs[BITS / RUN];

    DEVICE void load(const u8* tile, int lane) {
#pragma unroll
        for (int i = 0; i < BITS / RUN; i++) {
            runs[i] = ((const Run*)tile)[i * WARP_SIZE + lane];
        }
    }

    DEVICE void store(u8* tile, int lane) const {
#pragma unroll
        for (int i = 0; i < BITS / RUN; i++) {
            ((Run*)tile)[i * WARP_SIZE + lane] = runs[i];
        }
    }

    DEVICE u32& word(int i) {
        return runs[i / RUN].at[i % RUN];
    }

    // Both codes of a pair, one in each half of the result. This is not for f32, whose pairs are two whole
    // words.
    DEVICE u32 pair(int p) {
        const u32 low = (low_word(p) >> shift(p, LOW_BITS)) & mask(LOW_BITS);
        if (HIGH_BITS == 0) return low;
        const u32 high = (high_word(p) >> shift(p, HIGH_BITS)) & mask(HIGH_BITS);
        return low | (high << HIGH_PLANE_SHIFT);
    }

    // Adds a pair to words that started as zero.
    DEVICE void put(int p, u32 first, u32 second) {
        if (CODE == DENSE_F32) {
            f32_word(p, 0) = first;
            f32_word(p, 1) = second;
            return;
        }
        const u32 both = first | (second << HALF_WORD_BITS);
        low_word(p) |= (both & mask(LOW_BITS)) << shift(p, LOW_BITS);
        if (HIGH_BITS == 0) return;
        high_word(p) |= ((both >> HIGH_PLANE_SHIFT) & mask(HIGH_BITS)) << shift(p, HIGH_BITS);
    }

    // The first or second element of a pair, before its scale and bias.
    DEVICE float value(int p, int second) {
        if (CODE == DENSE_F32) return __uint_as_float(f32_word(p, second));
        const u16 code = pair(p) >> (HALF_WORD_BITS * second);
        if (CODE == DENSE_F16) return widen(f16{code});
        if (CODE == DENSE_BF16) return widen(bf16{code});
        if (CODE == E2M1) return e2m1_value(code);
        if (CODE == E4M3) return widen(e4m3{u8(code)});
        return code;
    }

    // The lowest `bits` bits of each half of a word.
    DEVICE static constexpr u32 mask(int bits) {
        constexpr u32 BOTH_HALVES = 0x00010001u;
        return bits >= HALF_WORD_BITS ? ~0u : ((1u << bits) - 1) * BOTH_HALVES;
    }

private:
    // Every format compiles the branches of the others too. The remainders here keep the shifts and indices
    // of those branches in range.
    static constexpr int HIGH_PLANE_SHIFT = LOW_BITS % HALF_WORD_BITS;
    DEVICE u32& low_word(int p) {
        return word(p * LOW_BITS / HALF_WORD_BITS % BITS);
    }
    DEVICE u32& high_word(int p) {
        return word((LOW_BITS + p * HIGH_BITS / HALF_WORD_BITS) % BITS);
    }
    DEVICE u32& f32_word(int p, int second) {
        return word((2 * p + second) % BITS);
    }

    // Where a pair lies within each half of its word, in a plane of `bits` bits.
    DEVICE static constexpr int shift(int p, int bits) {
        return p * bits % HALF_WORD_BITS;
    }
};

// The scales of a lane's two rows in one group. After a tile's codes they lie as:
//
//     | group 0: rows 0 and 8 | rows 1 and 9 | ... | rows 7 and 15 | group 1: rows 0 and 8 | ...
DEVICE Scales* scales_at(const u8* tile, int lane, int group) {
    return (Scales*)(tile + CODE_BYTES) + group * TileSquare::SIDE + lane / TileSquare::ROW_LANES;
}

DEVICE float scale_of(const Scales& scales, int half) {
    return widen(scales.at[half * SCALE_FIELDS]);
}

DEVICE float bias_of(const Scales& scales, int half) {
    return CODE == AFFINE ? widen(scales.at[half * SCALE_FIELDS + SCALE_FIELDS - 1]) : 0.0f;
}

// One lane's share of a tile, dequantized.
DEVICE void decode(const u8* tile, int lane, float (&values)[PAIRS][2]) {
    Codes codes;
    codes.load(tile, lane);
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
#pragma unroll
        for (int second = 0; second < 2; second++) {
            float& value = values[p][second];
            value = codes.value(p, second);
            if (!QUANTIZED) continue;
            const Scales scales = *scales_at(tile, lane, pair_col(0, p) / GROUP);
            value = fmaf(value, scale_of(scales, pair_half(p)), bias_of(scales, pair_half(p)));
        }
    }
}

#endif
