// A lane's share of a tile whose codes are looked up: 4-bit indices of sixteen levels, which may themselves
// come from a codebook. Each level is an 8-bit symmetric code, so beyond this file no kernel knows of the
// lookup.
//
// Defines: those of tile.cuh; LEVELS, their bytes as four words; INDEX_BITS, for each of the codebook's
// tables; CODEBOOK, all those tables' entries.
#ifndef NIBBLES_CUH
#define NIBBLES_CUH
#include "tile.cuh"

static __device__ const u32 CODEBOOK_ENTRIES[] = {CODEBOOK};

// The codebook's codes for a lane's two rows, as one stream of bits. Octet p is the one that pair p lies in.
// The four lanes of those rows all read the same words:
//
//     | word 0: rows 0 and 8 | rows 1 and 9 | ... | rows 7 and 15 | word 1: rows 0 and 8 | ...
struct Octets {
    static constexpr int WORD_BITS = 32;
    static constexpr int WORDS = ceil_div(PAIRS * OCTET_BITS, WORD_BITS);

    u32 words[WORDS];

    DEVICE static u32& stored(Tile tile, int lane, int word) {
        return ((u32*)tile.codes)[word * TileSquare::SIDE + lane / TileSquare::ROW_LANES];
    }

    // Adds a code to words that started as zero.
    DEVICE void put(int p, u32 code) {
        const int word = p * OCTET_BITS / WORD_BITS, shift = p * OCTET_BITS % WORD_BITS;
        words[word] |= code << shift;
        if (shift + OCTET_BITS > WORD_BITS) words[(word + 1) % WORDS] |= u64(code) >> (WORD_BITS - shift);
    }

    // The indices of an octet's eight levels, with the first column's lowest.
    DEVICE u32 expanded(int p) const {
        constexpr int TABLE_BITS[] = {INDEX_BITS};
        const int word = p * OCTET_BITS / WORD_BITS, shift = p * OCTET_BITS % WORD_BITS;
        u32 code = (u64(words[(word + 1) % WORDS]) << WORD_BITS | words[word]) >> shift;
        const u32* table = CODEBOOK_ENTRIES;
        u32 nibbles = 0;
#pragma unroll
        for (const int bits : TABLE_BITS) {
            nibbles |= table[code & ((1 << bits) - 1)];
            code >>= bits;
            table += 1 << bits;
        }
        return nibbles;
    }
};

// Each half of a word selects the bytes of one word of 8-bit codes, so its nibbles are in their order:
//
//    15     12 11      8 7       4 3       0
//   | pair 1  | pair 0  | pair 1  | pair 0  |
//   |  second elements  |  first elements   |
struct Nibbles {
    static constexpr int WORDS = 4;
    Pack<u32, WORDS> words;

    DEVICE static Pack<u32, WORDS>& stored(Tile tile, int lane) {
        return ((Pack<u32, WORDS>*)tile.codes)[lane];
    }

    DEVICE static Nibbles of(Tile tile, int lane) {
        if (LOOKUP == IN_LEVELS) return {stored(tile, lane)};
        Octets octets;
#pragma unroll
        for (int word = 0; word < Octets::WORDS; word++) {
            octets.words[word] = Octets::stored(tile, lane, word);
        }
        Nibbles nibbles = {};
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            const u32 own = octets.expanded(p) >> (4 * pair_col(lane, 0));
            nibbles.put(p, own & 0xf, own >> 4 & 0xf);
        }
        return nibbles;
    }

    // Adds a pair to words that started as zero.
    DEVICE void put(int p, u32 first, u32 second) {
        words.at[p / 4] |= (first | second << 8) << (p / 2 % 2 * 16 + p % 2 * 4);
    }

    // The levels of pairs 2i and 2i + 1. One instruction selects among eight bytes, so the low three bits of
    // each index choose within both halves of the table, and its top bit then chooses the half.
    DEVICE u32 levels(int i) const {
        constexpr u32 TABLE[] = {LEVELS};
        constexpr u32 LOW_BITS = 0x77777777, TOP_BITS = 0x88888888, IN_PLACE = 0x32103210;
        const u32 word = words.at[i / 2 % WORDS];
        const u32 within = (word & LOW_BITS) >> (i % 2 * 16);
        const u32 halves = ((word & TOP_BITS) >> 1 | IN_PLACE) >> (i % 2 * 16);
        return select_bytes(select_bytes(TABLE[0], TABLE[1], within),
                            select_bytes(TABLE[2], TABLE[3], within), halves);
    }
};

#endif
