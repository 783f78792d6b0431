// Multiplies weight tiles of several groups by one or two input rows, with each lane scaling only one group.
//
// In gemv_tile.cuh the four lanes of a quad all decode the same scales, for columns of B that mostly have no
// input row. Here each group has columns of its own instead, which are zero outside that group. So one chain
// of `mma` crosses the tile, and leaves each group's sums with another lane. With two groups:
//
//     lane of the quad   |    0    |    1    |    2    |    3    |
//     column of B        |  0   1  |  2   3  |  4   5  |  6   7  |
//     k in group 0       | x0   .  |  0   .  | x1   .  |  0   .  |     x0 and x1 are the input rows, and the
//     k in group 1       |  0   .  | x0   .  |  0   .  | x1   .  |     odd columns are not used.
//
// With four groups each lane has one, and its two columns are the two rows. With one, only the even columns
// of the first two lanes count. The compiler drops the work of scaling the sums that are not used.
//
// Defines: those of gemv_tile.cuh.
#ifndef GEMV_SPREAD_CUH
#define GEMV_SPREAD_CUH
#include "gemv_tile.cuh"

// A lane's sums that are used are this many registers apart.
constexpr int USED_SUMS_STRIDE = SUM_PARTS == QUAD_LANES ? 1 : 2;

DEVICE int input_row_of(int column) {
    return SUM_PARTS == QUAD_LANES ? column % 2 : column / 2 / SUM_PARTS;
}

DEVICE int group_of(int column) {
    return column / 2 % SUM_PARTS;
}

// Adds up the lanes' parts of a sum, in the order of `join_parts`.
DEVICE float join_lanes(float part) {
#pragma unroll
    for (int apart = 1; apart < SUM_PARTS; apart *= 2) {
        part += shuffle_xor(part, apart);
    }
    return part;
}

// Takes what `multiply_tiles` does. Each lane gets the part of the sums that is its own group's.
template <int CHUNKS, int ROWS, class TileAt, class InputAt>
DEVICE void multiply_spread(TileAt tile_at, InputAt input_at, int lane, PartSums (&sums)[ROWS]) {
    TileOperands<CHUNKS, ROWS> operands(tile_at, input_at, lane);
    float code_sums[CHUNKS][ROWS][C_REGISTERS] = {};
    float input_sums[CHUNKS][C_REGISTERS] = {};
#pragma unroll
    for (int step = 0; step < TILE_K_STEPS; step++) {
        // A lane holds the same column of B as it holds rows of A.
        const bool is_in_group = group_of(lane / QUAD_LANES) == step * MMA_K / GROUP;
        operands.multiply(step, is_in_group ? INPUT_FACTOR : 0, code_sums, input_sums);
    }
    operands.for_each_tile([&](int chunk, int row) {
        TileScales scales;
        scales.load_as_first(tile_at(chunk, row), lane, group_of(c_column(lane, 0)));
        add_group(scales, 0, code_sums[chunk][row], input_sums[chunk], sums[row][0]);
    });
}
#endif
