// What the host says about a step. It is there before the first kernel starts, so it may be read at any time.
#ifndef STEP_CUH
#define STEP_CUH
#include "common.cuh"

constexpr int BLOCK_TOKENS = 32;
// In `Row::token`, marks the rest as an output of the step before.
constexpr u32 CHOSEN = 0x80000000u;
constexpr u32 NO_TOKEN = 0xffffffffu;

struct alignas(16) Row {
  HOST_FIELDS(Row);
};

DEVICE const u32* block_table(const Row* rows, const Row& row, int pool) {
  return (const u32*)rows + row.tables + pool * row.table_len;
}

// A token's scales in an int8 cache. The second is for the elements that serve as values, which may be part of the key.
enum ScaleOf { KEY_SCALE, VALUE_SCALE };

// The scale that brings the greatest of a warp's magnitudes to 127.
DEVICE float int8_scale(float magnitude) { return fmaxf(warp_reduce_max(magnitude), 1e-30f) / 127; }

// A paged state. For each block and head it holds the keys of all the block's tokens, then their values, and in int8
// then their scales.
template <class T, int KEY, int OWN_VALUE> struct Cache {
  static constexpr bool SCALED = sizeof(T) == 1;
  static constexpr int ELEMENTS = BLOCK_TOKENS * (KEY + OWN_VALUE);

  HOST_FIELDS(Cache);

  DEVICE T* page(u32 block, int head) const {
    return data + ((u64)block * heads + head) * (ELEMENTS + SCALED * 2 * BLOCK_TOKENS * sizeof(float));
  }
  DEVICE T* key(u32 block, int head, int position) const {
    return page(block, head) + position % BLOCK_TOKENS * KEY;
  }
  DEVICE T* value(u32 block, int head, int position) const {
    if (OWN_VALUE == 0) return key(block, head, position);
    return page(block, head) + BLOCK_TOKENS * KEY + position % BLOCK_TOKENS * OWN_VALUE;
  }
  DEVICE float* scale(u32 block, int head, int position, ScaleOf which) const {
    return (float*)(page(block, head) + ELEMENTS) + which * BLOCK_TOKENS + position % BLOCK_TOKENS;
  }
  // The first position that a query sees.
  DEVICE int window_start(int position) const { return max(0, position - window + 1); }
};

// What turns `q . k` into a softmax.
struct Scoring {
  HOST_FIELDS(Scoring);

  DEVICE float operator()(float dot) const { return cap > 0 ? cap * tanhf(dot * scale / cap) : dot * scale; }
  DEVICE float sink(int head) const { return sinks ? sinks[head] : NO_SCORE; }
};
#endif
