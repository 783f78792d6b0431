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
// In memory a tile is its codes (see codes.cuh) and then, if it is quantized, its scales (see scales.cuh).
// With two levels of scales it has only its groups' multipliers, and two neighbouring tiles, which are twins,
// share their super-block's scales. Those lie between them, so each twin can be copied alone, as one window:
//
//     | codes | multipliers | shared scales | codes | multipliers |
//     |<---- window of the even twin ------>|
//                           |<------ window of the odd twin ----->|
//
// The operand of mma.m16n8k16:
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
// Marlin also stores its weights in that order: https://arxiv.org/abs/2408.11743
//
// Defines: CODE and BITS, which describe a code once it has been looked up; LOOKUP; OCTET_BITS, what the
// codes of eight weights take in memory; GROUP, the columns of a tile that share a scale; SCALE, the type of
// a scale; MULTIPLIER.
#ifndef TILE_CUH
#define TILE_CUH
#include "common.cuh"

enum Code { DENSE_F32, DENSE_F16, DENSE_BF16, AFFINE, SYMMETRIC, E2M1, E4M3 };
enum Lookup { NO_LOOKUP, IN_LEVELS, IN_CODEBOOK };
enum Multiplier { NO_MULTIPLIER, I8_MULTIPLIER, U4_MULTIPLIER, ODD4_MULTIPLIER };

constexpr int TILE_ROWS = HOST_TILE_ROWS, TILE_COLS = HOST_TILE_COLS;
// The pairs that one lane holds.
constexpr int PAIRS = TILE_ROWS * TILE_COLS / WARP_SIZE / 2;
constexpr bool QUANTIZED = CODE >= AFFINE;
constexpr bool INTEGER_CODES = CODE == AFFINE || CODE == SYMMETRIC;
constexpr bool TWO_LEVELS = MULTIPLIER != NO_MULTIPLIER;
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

// A scale, and a bias if there is one.
constexpr int SCALE_FIELDS = CODE == AFFINE ? 2 : 1;
constexpr int MULTIPLIER_BITS = MULTIPLIER == I8_MULTIPLIER ? 8 : 4;
// What a row stores of each field for one group.
constexpr int FIELD_BITS = !QUANTIZED ? 0 : TWO_LEVELS ? MULTIPLIER_BITS : 8 * sizeof(SCALE);

constexpr int CODE_BYTES = TILE_ROWS * TILE_COLS / 8 * OCTET_BITS / 8;
constexpr int UNSHARED_BYTES = CODE_BYTES + TILE_ROWS * GROUPS * SCALE_FIELDS * FIELD_BITS / 8;
constexpr int TWINS_SHARED_BYTES = TWO_LEVELS ? TILE_ROWS * SCALE_FIELDS * sizeof(SCALE) : 0;
// With twins this is an average, so a run of tiles must start and end at an even chunk.
constexpr int TILE_BYTES = UNSHARED_BYTES + TWINS_SHARED_BYTES / 2;
constexpr int WINDOW_BYTES = UNSHARED_BYTES + TWINS_SHARED_BYTES;

// Where a chunk's window starts, within its row of tiles.
DEVICE constexpr int window_offset(int chunk) {
    return chunk * TILE_BYTES - (chunk & 1) * (TWINS_SHARED_BYTES / 2);
}

struct Tile {
    u8* codes;
    u8* shared_scales;

    DEVICE static Tile in_window(const u8* window, int chunk) {
        const bool is_odd = TWO_LEVELS && (chunk & 1);
        return {(u8*)window + (is_odd ? TWINS_SHARED_BYTES : 0), (u8*)window + (is_odd ? 0 : UNSHARED_BYTES)};
    }

    DEVICE static Tile in_run(const u8* run, int chunk) {
        return in_window(run + window_offset(chunk), chunk);
    }
};

struct TiledMatrix {
    HOST_FIELDS(TiledMatrix);

    // The rows of tiles in one matrix.
    DEVICE int tile_rows() const {
        return ceil_div(rows, TILE_ROWS);
    }

    // The start of a run of tiles.
    DEVICE u8* run(int tile_row, int chunk) const {
        return tiles + ((u64)tile_row * chunks + chunk) * TILE_BYTES;
    }

    DEVICE Tile tile(int tile_row, int chunk) const {
        return TWO_LEVELS ? Tile::in_run(run(tile_row, 0), chunk) : Tile{run(tile_row, chunk)};
    }
};

#endif
