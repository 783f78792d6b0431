// The scales and biases of a lane's two rows of a tile.
//
// Defines: those of tile.cuh; UNIT, a power of two by which every scale is multiplied.
#ifndef SCALES_CUH
#define SCALES_CUH
#include "tile.cuh"

// A scale, and its bias if it has one, for a lane's upper row and then for its lower row.
typedef Pack<SCALE, 2 * SCALE_FIELDS> Scales;

// With one level of scales, those of one group. After a tile's codes they lie as:
//
//     | group 0: rows 0 and 8 | rows 1 and 9 | ... | rows 7 and 15 | group 1: rows 0 and 8 | ...
DEVICE Scales* scales_at(Tile tile, int lane, int group) {
    return (Scales*)(tile.codes + CODE_BYTES) + group * TileSquare::SIDE + lane / TileSquare::ROW_LANES;
}

// With two levels, those of the super-block, which lie as one such group does.
DEVICE Scales* shared_scales_at(Tile tile, int lane) {
    return (Scales*)tile.shared_scales + lane / TileSquare::ROW_LANES;
}

DEVICE float scale_of(const Scales& scales, int half) {
    return widen(scales.at[half * SCALE_FIELDS]) * UNIT;
}

DEVICE float bias_of(const Scales& scales, int half) {
    return CODE == AFFINE ? widen(scales.at[half * SCALE_FIELDS + SCALE_FIELDS - 1]) : 0.0f;
}

// All the multipliers of a lane's two rows, which it loads at once. For each group they are in the order of
// `Scales`.
struct Multipliers {
    static constexpr int WORD_BITS = 32;
    static constexpr int COUNT = GROUPS * 2 * SCALE_FIELDS;
    // Two bytes of them count as a word too.
    static constexpr int BYTES = ceil_div(COUNT * MULTIPLIER_BITS, 8), WORDS = ceil_div(BYTES, sizeof(u32));
    // A signed multiplier is stored with this added.
    static constexpr int OFFSET = MULTIPLIER == I8_MULTIPLIER ? 128 : 0;

    Pack<u32, WORDS> words;

    DEVICE static u8* stored(Tile tile, int lane) {
        return tile.codes + CODE_BYTES + lane / TileSquare::ROW_LANES * BYTES;
    }

    DEVICE void load(Tile tile, int lane) {
        if (BYTES < sizeof(u32)) {
            words.at[0] = *(const u16*)stored(tile, lane);
        } else {
            words = *(const Pack<u32, WORDS>*)stored(tile, lane);
        }
    }

    // Loads only one group's, in the place of the first group's.
    DEVICE void load_as_first(Tile tile, int lane, int group) {
        const u8* own = stored(tile, lane) + group * (BYTES / GROUPS);
        words.at[0] = BYTES / GROUPS == 4 ? *(const u32*)own : BYTES / GROUPS == 2 ? *(const u16*)own : *own;
    }

    DEVICE void store(Tile tile, int lane) const {
        if (BYTES < sizeof(u32)) {
            *(u16*)stored(tile, lane) = words.at[0];
        } else {
            *(Pack<u32, WORDS>*)stored(tile, lane) = words;
        }
    }

    DEVICE static constexpr int index(int group, int half, int field) {
        return (2 * group + half) * SCALE_FIELDS + field;
    }

    // Adds one, as a checkpoint stores it, to words that started as zero.
    DEVICE void put(int index, u32 bits) {
        words.at[index * MULTIPLIER_BITS / WORD_BITS] |= (bits ^ OFFSET)
                                                         << (index * MULTIPLIER_BITS % WORD_BITS);
    }

    // A multiplier times an f16, exactly. A conversion would be slow, so its bits become the second byte of
    // the float 2^15, in which that byte counts ones. One multiply-add then takes the 2^15 away again.
    DEVICE float times(int index, float number) const {
        constexpr float BASE = 1 << 15;
        constexpr u32 BASE_BITS = 0x47000000, NIBBLES = 0x0f0f0f0f, BASE_AROUND_BYTE_0 = 0x7604;
        const int bit = index * MULTIPLIER_BITS % WORD_BITS;
        u32 bytes = words.at[index * MULTIPLIER_BITS / WORD_BITS];
        if (MULTIPLIER_BITS == 4) bytes = bytes >> (bit % 8) & NIBBLES;
        if (MULTIPLIER == ODD4_MULTIPLIER) bytes = 2 * bytes + (NIBBLES / 0xf);
        const u32 shifted = select_bytes(bytes, BASE_BITS, BASE_AROUND_BYTE_0 | (bit / 8) << 4);
        return fmaf(__uint_as_float(shifted), number, number * -(BASE + OFFSET));
    }
};

// One scale or bias, read alone. Unlike with `TileScales`, lanes may ask for different ones.
DEVICE float read_field(Tile tile, int lane, int group, int half, int field) {
    const Scales* scales = TWO_LEVELS ? shared_scales_at(tile, lane) : scales_at(tile, lane, group);
    const float number = widen(((const SCALE*)scales)[half * SCALE_FIELDS + field]);
    if (!TWO_LEVELS) return number * UNIT;
    const int bit = Multipliers::index(group, half, field) * MULTIPLIER_BITS;
    const u32 byte = Multipliers::stored(tile, lane)[bit / 8];
    return number * Multipliers{{MULTIPLIER_BITS == 8 ? byte : byte >> bit % 8}}.times(0, UNIT);
}

// Loading is apart from decoding, so that other work can hide its latency.
struct TileScales {
    Scales stored[TWO_LEVELS ? 1 : GROUPS];
    Multipliers multipliers;

    DEVICE void load(Tile tile, int lane) {
        if (TWO_LEVELS) {
            stored[0] = *shared_scales_at(tile, lane);
            multipliers.load(tile, lane);
        } else if (QUANTIZED) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                stored[TWO_LEVELS ? 0 : group] = *scales_at(tile, lane, group);
            }
        }
    }

    // Loads only one group's, which is then asked for as the first. Lanes may load different groups.
    DEVICE void load_as_first(Tile tile, int lane, int group) {
        stored[0] = TWO_LEVELS ? *shared_scales_at(tile, lane) : *scales_at(tile, lane, group);
        if (TWO_LEVELS) multipliers.load_as_first(tile, lane, group);
    }

    DEVICE float scale(int group, int half) const {
        if (!QUANTIZED) return 1;
        const float number = scale_of(stored[TWO_LEVELS ? 0 : group], half);
        return TWO_LEVELS ? multipliers.times(Multipliers::index(group, half, 0), number) : number;
    }

    DEVICE float bias(int group, int half) const {
        if (CODE != AFFINE) return 0;
        const float number = bias_of(stored[TWO_LEVELS ? 0 : group], half);
        return TWO_LEVELS ? multipliers.times(Multipliers::index(group, half, SCALE_FIELDS - 1), number)
                          : number;
    }
};

#endif
