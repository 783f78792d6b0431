// A lane's share of a tile's codes.
//
// Defines: those of nibbles.cuh.
#ifndef CODES_CUH
#define CODES_CUH
#include "nibbles.cuh"

// The middle of the range of integer codes, which is a symmetric code's zero. (`% 8` keeps the shift in range
// for dense weights.)
constexpr float MIDPOINT = INTEGER_CODES ? 1 << ((BITS - 1) % 8) : 0;

// Codes of 3, 5 or 6 bits are kept as two planes, such as 4 low bits and 2 high ones, so that no code
// straddles a word.
constexpr int LOW_BITS = BITS == 3 ? 2 : (BITS == 5 || BITS == 6) ? 4 : BITS;
constexpr int HIGH_BITS = BITS - LOW_BITS;

// The codes are BITS words: those of the low plane, then those of the high one.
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
    static constexpr int BYTE_BITS = 8, HALF_WORD_BITS = 16;
    static constexpr int RUN = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;
    typedef Pack<u32, RUN> Run;

    Run runs[BITS / RUN];

    DEVICE void load(Tile tile, int lane) {
        if (LOOKUP != NO_LOOKUP) return look_up(Nibbles::of(tile, lane));
#pragma unroll
        for (int i = 0; i < BITS / RUN; i++) {
            runs[i] = ((const Run*)tile.codes)[i * WARP_SIZE + lane];
        }
    }

    DEVICE void store(Tile tile, int lane) const {
#pragma unroll
        for (int i = 0; i < BITS / RUN; i++) {
            ((Run*)tile.codes)[i * WARP_SIZE + lane] = runs[i];
        }
    }

    DEVICE u32& word(int i) {
        return runs[i / RUN].at[i % RUN];
    }

    // Both codes of a pair, one in each half of the result. This is not for f32, whose pairs are two whole
    // words.
    DEVICE u32 pair(int p) {
        if (HIGH_BITS == 0) return (low_word(p) >> shift(p, LOW_BITS)) & mask(LOW_BITS);
        // The planes are joined for two pairs at once, which lie a byte apart in both.
        constexpr u32 EVEN_BYTES = 0x4240, ODD_BYTES = 0x4341;
        const u32 low = low_word(p) >> shift(p, LOW_BITS) % BYTE_BITS;
        const int down = high_shift(p) % BYTE_BITS - HIGH_PLANE_SHIFT;
        const u32 high = down < 0 ? high_word(p) << -down : high_word(p) >> down;
        const u32 bytes = (low & byte_mask(LOW_BITS)) | (high & (byte_mask(HIGH_BITS) << HIGH_PLANE_SHIFT));
        return select_bytes(bytes, 0, byte_of(p) == 0 ? EVEN_BYTES : ODD_BYTES);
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
        high_word(p) |= ((both >> HIGH_PLANE_SHIFT) & mask(HIGH_BITS)) << high_shift(p);
    }

    // The first or second element of a pair, before its scale and bias.
    DEVICE float value(int p, int second) {
        if (CODE == DENSE_F32) return __uint_as_float(f32_word(p, second));
        const u16 code = pair(p) >> (HALF_WORD_BITS * second);
        if (CODE == DENSE_F16) return widen(f16{code});
        if (CODE == DENSE_BF16) return widen(bf16{code});
        if (CODE == E2M1) return e2m1_value(code);
        if (CODE == E4M3) return widen(e4m3{u8(code)});
        return CODE == SYMMETRIC ? code - MIDPOINT : code;
    }

    // The lowest `bits` bits of each half of a word.
    DEVICE static constexpr u32 mask(int bits) {
        constexpr u32 BOTH_HALVES = 0x00010001u;
        return bits >= HALF_WORD_BITS ? ~0u : ((1u << bits) - 1) * BOTH_HALVES;
    }

private:
    DEVICE void look_up(Nibbles nibbles) {
#pragma unroll
        for (int i = 0; i < BITS; i++) {
            word(i) = nibbles.levels(i);
        }
    }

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

    // The lowest `bits` bits of each byte of a word.
    DEVICE static constexpr u32 byte_mask(int bits) {
        return mask(bits) | mask(bits) << BYTE_BITS;
    }

    // Which byte of those halves has its low plane.
    DEVICE static constexpr int byte_of(int p) {
        return shift(p, LOW_BITS) / BYTE_BITS;
    }

    // Its high plane is in the same byte of its own word, among the other pairs that have that byte.
    DEVICE static constexpr int high_shift(int p) {
        constexpr int BYTE_PAIRS = ceil_div(BYTE_BITS, LOW_BITS);
        const int earlier = p / (2 * BYTE_PAIRS) * BYTE_PAIRS + p % BYTE_PAIRS;
        return byte_of(p) * BYTE_BITS + earlier * HIGH_BITS % BYTE_BITS;
    }
};

#endif
