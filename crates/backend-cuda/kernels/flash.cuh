// One warp's running softmax over keys and values in shared memory, on the tensor cores.
//
// Defines: KEY_DIM, which is the values' size too.
#pragma once
#include "ptx.cuh"
#include "step.cuh"

// The padding puts neighbouring rows in different banks.
constexpr int PITCH = KEY_DIM + 8;
// 16-byte pieces in a head.
constexpr int PIECES = KEY_DIM / 8;
constexpr float LOG2_E = 1.44269504f;

typedef Cache<bf16, KEY_DIM, KEY_DIM> KvCache;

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

  // `query` is query lane % 16 of the first tile.
  DEVICE void score(const bf16* query, const bf16* keys) {
    const int lane = lane_id();
    const bf16* key = keys + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 8;
    memset(scores, 0, sizeof(scores));
#pragma unroll
    for (int d = 0; d < KEY_DIM; d += 16) {
      u32 q[TILES][4], k[4];
#pragma unroll
      for (int t = 0; t < TILES; t++) load_matrices(q[t], query + t * 16 * PITCH + d + lane / 16 * 8);
#pragma unroll
      for (int j = 0; j < KEYS / 16; j++) {
        load_matrices(k, key + j * 16 * PITCH + d);
#pragma unroll
        for (int t = 0; t < TILES; t++) mma(scores[t][2 * j], q[t], k), mma(scores[t][2 * j + 1], q[t], k + 2);
      }
    }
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
        best = fmaxf(top[t][half], lanes_max<4>(best) * factor);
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
    const bf16* value = values + lane_id() % 16 * PITCH + lane_id() / 16 * 8;
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
      u32 weights[TILES][4], v[4];
#pragma unroll
      for (int i = 0; i < 4 * TILES; i++) {
        const float* pair = scores[i / 4][2 * j + i % 4 / 2] + i % 2 * 2;
        weights[i / 4][i % 4] = to_pair(pair[0], pair[1]);
      }
#pragma unroll
      for (int d = 0; d < KEY_DIM / 16; d++) {
        load_transposed_matrices(v, value + j * 16 * PITCH + d * 16);
#pragma unroll
        for (int t = 0; t < TILES; t++) mma(sums[t][2 * d], weights[t], v), mma(sums[t][2 * d + 1], weights[t], v + 2);
      }
    }
  }

 private:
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

// Starts copying COUNT neighbouring keys or values, shared among THREADS threads. Those outside `first..=last`
// become zero, since a weight of zero would not cancel a stale NaN.
template <int COUNT, int THREADS> DEVICE void copy_heads(bf16* to, const bf16* from, int first, int last) {
#pragma unroll
  for (int i = 0; i < ceil_div(COUNT * PIECES, THREADS); i++) {
    const int piece = i * THREADS + threadIdx.x % THREADS, row = piece / PIECES;
    if (COUNT * PIECES % THREADS != 0 && row >= COUNT) break;
    copy_16(to + row * PITCH + piece % PIECES * 8, from + piece * 8, row >= first && row <= last);
  }
}
