// Rearranges a slab of rows, as a checkpoint stores them, into tiles. A warp packs one tile, and whatever
// lies past the matrix's edge is zero.
//
// Defines: those of tile.cuh; WARPS.
#include "tile.cuh"

HOST_STRUCT(Slab);
HOST_STRUCT(PackArgs);

constexpr int THREADS = WARPS * WARP_SIZE;

// The part of the slab that one tile holds.
struct Region {
    int first_row, end_row, first_col;
};

// A stored row is a stream of bits, lowest first, so a code may straddle two bytes.
DEVICE u32 stored_code(const Slab& slab, int row, int col) {
    constexpr int BYTE_BITS = 8;
    const u8* stream = slab.codes + (u64)row * (slab.cols * BITS / BYTE_BITS);
    if (BITS == 32) return ((const u32*)stream)[col];
    if (BITS == 16) return ((const u16*)stream)[col];
    const int byte = col * BITS / BYTE_BITS;
    const int shift = col * BITS % BYTE_BITS;
    const u32 next = shift + BITS > BYTE_BITS ? stream[byte + 1] : 0;
    const u32 both_bytes = stream[byte] | (next << BYTE_BITS);
    return u8((both_bytes >> shift) & Codes::mask(BITS));
}

DEVICE void pack_codes(const Slab& slab, Region region, u8* tile) {
    const int lane = lane_id();
    Codes codes = {};
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
        const int row = region.first_row + pair_row(lane, p);
        const auto code_at = [&](int col) {
            return row < region.end_row && col < slab.cols ? stored_code(slab, row, col) : 0;
        };
        const int col = region.first_col + pair_col(lane, p);
        codes.put(p, code_at(col), code_at(col + 1));
    }
    codes.store(tile, lane);
}

// The lanes that share a row take one group each.
DEVICE void pack_scales(const Slab& slab, Region region, u8* tile) {
    static_assert(GROUPS <= TileSquare::ROW_LANES);
    const int lane = lane_id();
    const int group = lane % TileSquare::ROW_LANES;
    if (group >= GROUPS) return;
    const int col = region.first_col + group * GROUP;
    Scales scales = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = region.first_row + pair_row(lane, half);
        if (row >= region.end_row || col >= slab.cols) continue;
        const u64 at = (u64)row * (slab.cols / slab.group) + col / slab.group;
        scales.at[half * SCALE_FIELDS] = slab.scales[at];
        if (CODE == AFFINE) scales.at[half * SCALE_FIELDS + SCALE_FIELDS - 1] = slab.biases[at];
    }
    *scales_at(tile, lane, group) = scales;
}

KERNEL(THREADS) pack(PackArgs args) {
    await_previous_kernel();
    const Slab& slab = args.slab;
    const TiledMatrix& matrix = args.matrix;
    const int index = blockIdx.x * WARPS + warp_id();
    if (index >= args.tiles) return;

    const int tile_row = index / matrix.chunks;
    const int chunk = index % matrix.chunks;
    const int matrix_start = tile_row / matrix.tile_rows() * matrix.rows;
    Region region;
    region.first_row = matrix_start + tile_row % matrix.tile_rows() * TILE_ROWS;
    region.end_row = min(slab.rows, matrix_start + matrix.rows);
    region.first_col = chunk * TILE_COLS;

    u8* tile = matrix.tile(slab.first_tile_row + tile_row, chunk);
    pack_codes(slab, region, tile);
    if (QUANTIZED) pack_scales(slab, region, tile);
}
