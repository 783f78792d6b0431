// Rearranges a slab of rows, as a checkpoint stores them, into tiles. A warp packs one tile, and whatever
// lies past the matrix's edge is zero.
//
// Defines: those of weights.cuh; WARPS.
#include "weights.cuh"

HOST_STRUCT(Slab);
HOST_STRUCT(PackArgs);

constexpr int THREADS = WARPS * WARP_SIZE;

// The part of the slab that one tile holds.
struct Region {
    int first_row, end_row, first_col;
};

// Some bits of a stream that has its lowest first. They may straddle several bytes.
template <int COUNT>
DEVICE u32 stored_bits(const u8* stream, int index) {
    constexpr int BYTE_BITS = 8;
    if (COUNT == 32) return ((const u32*)stream)[index];
    const int first = index * COUNT / BYTE_BITS, shift = index * COUNT % BYTE_BITS;
    u64 window = 0;
    for (int byte = 0; byte * BYTE_BITS < shift + COUNT; byte++) {
        window |= u64(stream[first + byte]) << (byte * BYTE_BITS);
    }
    return window >> shift & ((1ull << COUNT) - 1);
}

// The code of one weight, or with a codebook of the octet that holds it.
DEVICE u32 stored_code(const Slab& slab, Region region, int lane, int pair, int element) {
    constexpr int WEIGHTS = LOOKUP == IN_CODEBOOK ? 8 : 1;
    const int row = region.first_row + pair_row(lane, pair);
    const int col = region.first_col + pair_col(lane, pair) + element;
    if (row >= region.end_row || col >= slab.cols) return 0;
    const u8* stream = slab.codes + row * ((u64)slab.cols * OCTET_BITS / 64);
    return stored_bits<OCTET_BITS * WEIGHTS / 8>(stream, col / WEIGHTS);
}

template <class LaneCodes>
DEVICE LaneCodes gather_pairs(const Slab& slab, Region region) {
    LaneCodes codes = {};
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
        codes.put(p, stored_code(slab, region, lane_id(), p, 0), stored_code(slab, region, lane_id(), p, 1));
    }
    return codes;
}

// The first of the lanes that share two rows packs what they share.
DEVICE bool is_first_of_rows() {
    return lane_id() % TileSquare::ROW_LANES == 0;
}

DEVICE void pack_codes(const Slab& slab, Region region, Tile tile) {
    if (LOOKUP == NO_LOOKUP) {
        gather_pairs<Codes>(slab, region).store(tile, lane_id());
    } else if (LOOKUP == IN_LEVELS) {
        Nibbles::stored(tile, lane_id()) = gather_pairs<Nibbles>(slab, region).words;
    } else if (is_first_of_rows()) {
        Octets octets = {};
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            octets.put(p, stored_code(slab, region, lane_id(), p, 0));
        }
#pragma unroll
        for (int word = 0; word < Octets::WORDS; word++) {
            Octets::stored(tile, lane_id(), word) = octets.words[word];
        }
    }
}

// Calls `visit(half, field, stored)` with the scale, and any bias, that each of a lane's rows has at a
// column.
template <class Visit>
DEVICE void visit_fields(const Slab& slab, Region region, int col, Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = region.first_row + pair_row(lane_id(), half);
        if (row >= region.end_row || col >= slab.cols) continue;
        const u64 at =
            ((u64)row * (slab.cols / slab.section) + col / slab.section) * slab.section_scale_bytes;
#pragma unroll
        for (int field = 0; field < SCALE_FIELDS; field++) {
            visit(half, field, (field == 0 ? slab.scales : slab.biases) + at);
        }
    }
}

DEVICE Scales stored_scales(const Slab& slab, Region region, int col) {
    Scales scales = {};
    visit_fields(slab, region, col, [&](int half, int field, const u8* stored) {
        scales.at[half * SCALE_FIELDS + field] = *(const SCALE*)stored;
    });
    return scales;
}

// The lanes that share a row take one group each.
DEVICE void pack_scales(const Slab& slab, Region region, Tile tile) {
    static_assert(GROUPS <= TileSquare::ROW_LANES);
    const int group = lane_id() % TileSquare::ROW_LANES;
    if (group >= GROUPS) return;
    *scales_at(tile, lane_id(), group) = stored_scales(slab, region, region.first_col + group * GROUP);
}

DEVICE void pack_two_levels(const Slab& slab, Region region, Tile tile) {
    if (!is_first_of_rows()) return;
    const bool is_even_twin = region.first_col / TILE_COLS % 2 == 0;
    if (is_even_twin) *shared_scales_at(tile, lane_id()) = stored_scales(slab, region, region.first_col);

    const int first_group = region.first_col % slab.section / GROUP;
    Multipliers multipliers = {};
    visit_fields(slab, region, region.first_col, [&](int half, int field, const u8* stored) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const u32 bits = stored_bits<MULTIPLIER_BITS>(stored + sizeof(SCALE), first_group + group);
            multipliers.put(Multipliers::index(group, half, field), bits);
        }
    });
    multipliers.store(tile, lane_id());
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

    const Tile tile = matrix.tile(slab.first_tile_row + tile_row, chunk);
    pack_codes(slab, region, tile);
    if (TWO_LEVELS) {
        pack_two_levels(slab, region, tile);
    } else if (QUANTIZED) {
        pack_scales(slab, region, tile);
    }
}
