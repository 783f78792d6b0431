// One warp's running softmax over keys and values in shared memory, on the tensor cores.
//
// Defines: KEY_DIM, which is the values' size too; KV, the cache's type.
#pragma once
#include "ptx.cuh"
#include "step.cuh"

typedef Cache<KV, KEY_DIM, KEY_DIM> KvCache;
constexpr bool SCALED = KvCache::SCALED;

// The elements in 16 bytes. That much padding puts neighbouring rows in different banks.
constexpr int Q_PIECE = 8, KV_PIECE = 16 / sizeof(KV);
constexpr int Q_PITCH = KEY_DIM + Q_PIECE, KV_PITCH = KEY_DIM + KV_PIECE;
constexpr float LOG2_E = 1.44269504f;

// In shared memory, the scale of an int8 key or value lies in its row's padding.
DEVICE float* scale_in(const void* rows, int row) { return (float*)((KV*)rows + row * KV_PITCH + KEY_DIM); }

// The signed bytes 0 and 2 of a word, as bf16. Each is 128 plus its low seven bits, less 128 or 256 by its sign.
DEVICE u32 int8_pair(u32 word) {
  return pair_fma(and_or(word, 0x007f007f, 0x43004300), 0x3f803f80, and_or(word, 0x00800080, 0xc300c300));
}

// TILES tiles of 16 queries, against KEYS keys at a time. A lane has queries lane/4 and 8 + lane/4 of each
// tile: its two halves.
template <int TILES, int KEYS> struct Flash {
  float sums[TILES][KEY_DIM / 8][4] = {};
  // The greatest score so far, as a power of two, and this lane's part of the weights' total.
  float top[TILES][2], total[TILES][2] = {};
  float scores[TILES][KEYS / 8][4];

  DEVICE Flash() {
#pragma unroll
    for (int t = 0; t < TILES; t++) top[t][0] = top[t][1] = NO_SCORE;
  }

  // `query_at(i)` is where query `i` of the first tile lies.
  template <class QueryAt> DEVICE void score(QueryAt query_at, const bf16* keys) {
    const int lane = lane_id();
    const bf16* query = query_at(lane % 16);
    const bf16* key = keys + (lane % 8 + lane / 16 * 8) * KV_PITCH + lane / 8 % 2 * 8;
    memset(scores, 0, sizeof(scores));
#pragma unroll
    for (int d = 0; d < KEY_DIM; d += 16) {
      u32 q[TILES][4], k[4];
#pragma unroll
      for (int t = 0; t < TILES; t++) load_matrices(q[t], query + t * 16 * Q_PITCH + d + lane / 16 * 8);
#pragma unroll
      for (int j = 0; j < KEYS / 16; j++) {
        load_matrices(k, key + j * 16 * KV_PITCH + d);
#pragma unroll
        for (int t = 0; t < TILES; t++) mma(scores[t][2 * j], q[t], k), mma(scores[t][2 * j + 1], q[t], k + 2);
      }
    }
  }

  // Here a lane gets four neighbouring elements of a key, and pairs them as 0 with 2 and 1 with 3. A sum's order is
  // free, so it takes the same elements of the query.
  template <class QueryAt> DEVICE void score(QueryAt query_at, const i8* keys) {
    const int lane = lane_id();
    memset(scores, 0, sizeof(scores));
#pragma unroll
    for (int d = 0; d < KEY_DIM; d += 16) {
      u32 q[TILES][4], codes[4];
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        const uint2 four = *(const uint2*)(query_at(lane / 4 + i % 2 * 8) + i / 2 * 16 * Q_PITCH + d + lane % 4 * 4);
        q[i / 2][i % 2] = __byte_perm(four.x, four.y, 0x5410);
        q[i / 2][i % 2 + 2] = __byte_perm(four.x, four.y, 0x7632);
      }
#pragma unroll
      for (int j = 0; j < KEYS / 8; j++) {
        if (j % 4 == 0) load_matrices(codes, keys + (8 * j + lane) * KV_PITCH + d);
        const u32 k[2] = {int8_pair(codes[j % 4]), int8_pair(codes[j % 4] >> 8)};
#pragma unroll
        for (int t = 0; t < TILES; t++) mma(scores[t][j], q[t], k);
      }
    }
    each_score([&](float& score, int, int key) { score *= *scale_in(keys, key); });
  }

  // Turns scores into weights. Unless `all_visible`, `visible(query, key)` is asked about each.
  template <class Visible> DEVICE void weigh(const Scoring& scoring, bool all_visible, Visible visible) {
    float factor = scoring.scale * LOG2_E;
    if (scoring.cap > 0) {
      each_score([&](float& score, int, int) { score = scoring(score); });
      factor = LOG2_E;
    }
    if (!all_visible) {
      each_score([&](float& score, int query, int key) { score = visible(query, key) ? score : __int_as_float(0xff800000); });
    }
#pragma unroll
    for (int t = 0; t < TILES; t++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float best = scores[t][0][2 * half];
#pragma unroll
        for (int i = 1; i < KEYS / 4; i++) best = fmaxf(best, scores[t][i / 2][2 * half + i % 2]);
        best = fmaxf(top[t][half], warp_reduce_max<4>(best) * factor);
        const float fade = fast_exp2(top[t][half] - best);
        top[t][half] = best;
        total[t][half] *= fade;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
          float& score = scores[t][i / 2][2 * half + i % 2];
          total[t][half] += score = fast_exp2(fmaf(score, factor, -best));
        }
#pragma unroll
        for (int i = 0; i < KEY_DIM / 4; i++) sums[t][i / 2][2 * half + i % 2] *= fade;
      }
    }
  }

  DEVICE void add_values(const bf16* values) {
    const bf16* value = values + lane_id() % 16 * KV_PITCH + lane_id() / 16 * 8;
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
      u32 weights[TILES][4], v[4];
      narrow_weights(weights, j);
#pragma unroll
      for (int d = 0; d < KEY_DIM / 16; d++) {
        load_transposed_matrices(v, value + j * 16 * KV_PITCH + d * 16);
#pragma unroll
        for (int t = 0; t < TILES; t++) mma(sums[t][2 * d], weights[t], v), mma(sums[t][2 * d + 1], weights[t], v + 2);
      }
    }
  }

  // Here a word holds two neighbouring elements of two tokens, so the even elements and the odd are summed apart.
  DEVICE void add_values(const i8* values) {
    each_score([&](float& weight, int, int key) { weight *= *scale_in(values, key); });
#pragma unroll
    for (int j = 0; j < KEYS / 16; j += 2) {
      u32 weights[2][TILES][4], codes[4];
      narrow_weights(weights[0], j), narrow_weights(weights[1], j + 1);
#pragma unroll
      for (int d = 0; d < KEY_DIM / 16; d++) {
        load_transposed_matrices(codes, values + (16 * j + lane_id()) * KV_PITCH + d * 16);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const int step = i / 2, odd = i % 2;
          const u32 v[2] = {int8_pair(codes[2 * step] >> 8 * odd), int8_pair(codes[2 * step + 1] >> 8 * odd)};
#pragma unroll
          for (int t = 0; t < TILES; t++) mma(sums[t][2 * d + odd], weights[step][t], v);
        }
      }
    }
  }

  // Calls `visit(pair, first, second)` with this lane's sums for one half of a tile: elements 2 * pair and the next.
  template <class Visit> DEVICE void each_pair(int t, int half, Visit visit) const {
#pragma unroll
    for (int d = 0; d < KEY_DIM / 8; d++) {
      if (SCALED) visit(d / 2 * 8 + lane_id() % 4 * 2 + d % 2, sums[t][d & ~1][2 * half + d % 2], sums[t][d | 1][2 * half + d % 2]);
      else visit(4 * d + lane_id() % 4, sums[t][d][2 * half], sums[t][d][2 * half + 1]);
    }
  }

 private:
  // The weights of keys 16 * j onwards, as an operand.
  DEVICE void narrow_weights(u32 (&weights)[TILES][4], int j) const {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) {
      const float* pair = scores[i / 4][2 * j + i % 4 / 2] + i % 2 * 2;
      weights[i / 4][i % 4] = to_pair(pair[0], pair[1]);
    }
  }

  template <class Visit> DEVICE void each_score(Visit visit) {
#pragma unroll
    for (int t = 0; t < TILES; t++) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) {
        visit(scores[t][i / 4][i % 4], 16 * t + lane_id() / 4 + i % 4 / 2 * 8, i / 4 * 8 + 2 * (lane_id() % 4) + i % 2);
      }
    }
  }
};

// Neighbouring keys or values in the cache, and in int8 their scales.
struct Cached {
  KV* elements;
  float* scales;

  DEVICE Cached(const KvCache& cache, ScaleOf which, u32 block, int head, int position)
      : elements(which == KEY_SCALE ? cache.key(block, head, position) : cache.value(block, head, position)),
        scales(cache.scale(block, head, position, which)) {}

  // Starts copying COUNT of them, shared among THREADS threads. Those outside `first..=last` become zero, since a
  // weight of zero would not cancel a stale NaN.
  template <int COUNT, int THREADS> DEVICE void copy(KV* to, int first, int last) const {
    constexpr int PIECES = KEY_DIM / KV_PIECE;
#pragma unroll
    for (int i = 0; i < ceil_div(COUNT * PIECES, THREADS); i++) {
      const int piece = i * THREADS + threadIdx.x % THREADS, row = piece / PIECES;
      if (COUNT * PIECES % THREADS != 0 && row >= COUNT) break;
      copy_16(to + row * KV_PITCH + piece % PIECES * KV_PIECE, elements + piece * KV_PIECE, row >= first && row <= last);
    }
    const int row = threadIdx.x % THREADS;
    if (SCALED && row < COUNT) copy_4(scale_in(to, row), scales + row, row >= first && row <= last);
  }
};
