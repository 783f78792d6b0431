// The one layout of a weight matrix: tiles of 16 rows by 64 columns, a row of tiles after another.
//
// A tile is shared among 32 lanes in the order that matrix instructions want their first operand, so the tuned
// kernels never shuffle it. A lane holds 16 pairs of neighbours. A word keeps first elements in its low half
// and second elements in its high half, so that one shift and one mask give a pair. The tile's scales follow
// its codes.
//
// Defines: CODE, BITS, and for quantized weights GROUP (the columns of a tile that share a scale) and SCALE.
#ifndef TILE_CUH
#define TILE_CUH
#include "common.cuh"

enum Code { DENSE_F32, DENSE_F16, DENSE_BF16, AFFINE, E2M1, E4M3 };

constexpr int TILE_ROWS = 16, TILE_COLS = 64, PAIRS = 16;
constexpr bool QUANTIZED = CODE >= AFFINE;
constexpr int GROUPS = TILE_COLS / GROUP;

// The scale, and the bias if there is one, of a lane's upper row and then of its lower row.
constexpr int SCALE_FIELDS = CODE == AFFINE ? 2 : 1;
typedef Pack<SCALE, 2 * SCALE_FIELDS> Scales;

constexpr int CODE_BYTES = TILE_ROWS * TILE_COLS * BITS / 8;
constexpr int TILE_BYTES = CODE_BYTES + (QUANTIZED ? GROUPS * 8 * sizeof(Scales) : 0);

DEVICE constexpr int pair_half(int pair) { return pair % 2; }
DEVICE constexpr int pair_row(int lane, int pair) { return lane / 4 + 8 * pair_half(pair); }
DEVICE constexpr int pair_col(int lane, int pair) { return 8 * (pair / 2) + 2 * (lane % 4); }

// A width such as 6 bits is kept as two planes, of 4 and 2 bits, so that no code straddles a word.
constexpr int LOW_BITS = BITS == 3 ? 2 : BITS == 5 || BITS == 6 ? 4 : BITS, HIGH_BITS = BITS - LOW_BITS;

struct TiledMatrix {
  HOST_FIELDS(TiledMatrix);

  DEVICE int tile_rows() const { return ceil_div(rows, TILE_ROWS); }
  DEVICE u8* tile(int tile_row, int chunk) const { return tiles + ((u64)tile_row * chunks + chunk) * TILE_BYTES; }
};

// One lane's share of a tile's codes. The lanes' words alternate in runs that are as wide as one load.
struct Codes {
  static constexpr int RUN = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;
  typedef Pack<u32, RUN> Run;
  Run runs[BITS / RUN];

  DEVICE void load(const u8* tile, int lane) {
#pragma unroll
    for (int i = 0; i < BITS / RUN; i++) runs[i] = ((const Run*)tile)[i * WARP_SIZE + lane];
  }
  DEVICE void store(u8* tile, int lane) const {
#pragma unroll
    for (int i = 0; i < BITS / RUN; i++) ((Run*)tile)[i * WARP_SIZE + lane] = runs[i];
  }
  DEVICE u32& word(int i) { return runs[i / RUN].at[i % RUN]; }

  // Both codes of a pair, one in each half. Not for f32, whose pairs are two whole words.
  DEVICE u32 pair(int p) {
    const u32 low = word(p * LOW_BITS / 16 % BITS) >> (p * LOW_BITS % 16) & mask(LOW_BITS);
    if (HIGH_BITS == 0) return low;
    return low | (word((LOW_BITS + p * HIGH_BITS / 16) % BITS) >> (p * HIGH_BITS % 16) & mask(HIGH_BITS)) << LOW_BITS % 16;
  }

  // Adds a pair to words that started as zero.
  DEVICE void put(int p, u32 first, u32 second) {
    if (CODE == DENSE_F32) {
      word(2 * p % BITS) = first;
      word((2 * p + 1) % BITS) = second;
      return;
    }
    const u32 both = first | second << 16;
    word(p * LOW_BITS / 16 % BITS) |= (both & mask(LOW_BITS)) << (p * LOW_BITS % 16);
    if (HIGH_BITS == 0) return;
    word((LOW_BITS + p * HIGH_BITS / 16) % BITS) |= (both >> LOW_BITS % 16 & mask(HIGH_BITS)) << (p * HIGH_BITS % 16);
  }

  // An element before scale and bias.
  DEVICE float value(int p, int second) {
    if (CODE == DENSE_F32) return __uint_as_float(word((2 * p + second) % BITS));
    const u16 code = pair(p) >> 16 * second;
    if (CODE == DENSE_F16) return widen(f16{code});
    if (CODE == DENSE_BF16) return widen(bf16{code});
    if (CODE == E2M1) return e2m1_value(code);
    if (CODE == E4M3) return widen(e4m3{u8(code)});
    return code;
  }

  DEVICE static constexpr u32 mask(int bits) { return bits >= 16 ? ~0u : ((1u << bits) - 1) * 0x10001u; }
};

DEVICE Scales* scales_at(const u8* tile, int lane, int group) {
  return (Scales*)(tile + CODE_BYTES) + group * 8 + lane / 4;
}
DEVICE float scale_of(const Scales& scales, int half) { return widen(scales.at[half * SCALE_FIELDS]); }
DEVICE float bias_of(const Scales& scales, int half) {
  return CODE == AFFINE ? widen(scales.at[half * SCALE_FIELDS + SCALE_FIELDS - 1]) : 0.0f;
}

// One lane's share of a tile, as the f32 values that the checkpoint means.
DEVICE void decode(const u8* tile, int lane, float (&values)[PAIRS][2]) {
  Codes codes;
  codes.load(tile, lane);
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
#pragma unroll
    for (int second = 0; second < 2; second++) {
      values[p][second] = codes.value(p, second);
      if (!QUANTIZED) continue;
      const Scales scales = *scales_at(tile, lane, pair_col(0, p) / GROUP);
      values[p][second] = fmaf(values[p][second], scale_of(scales, pair_half(p)), bias_of(scales, pair_half(p)));
    }
  }
}
#endif
