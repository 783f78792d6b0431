// Rotary positions, with the norm of each head that some families put first.
//
// Defines: KEY_DIM, the head size; ROPE_START, ROPE_PAIRS and ROPE_INTERLEAVED.
#ifndef ROPE_CUH
#define ROPE_CUH
#include "step.cuh"

struct Rotation { float cos, sin; };

struct Rope {
  HOST_FIELDS(Rope);

  DEVICE Rotation rotation(const Row& row, int pair) const {
    Rotation turn;
    sincosf(row.position * frequencies[row.is_long * ROPE_PAIRS + pair], &turn.sin, &turn.cos);
    return {turn.cos * magnitude, turn.sin * magnitude};
  }
};

// One head, spread over a warp. Each element comes with its partner, so lanes exchange nothing.
struct Head {
  static constexpr int EACH = (KEY_DIM + WARP_SIZE - 1) / WARP_SIZE;
  float own[EACH], partner[EACH];

  DEVICE static int element(int i) { return i * WARP_SIZE + lane_id(); }
  DEVICE static bool turns(int e) { return e >= ROPE_START && e < ROPE_START + 2 * ROPE_PAIRS; }
  DEVICE static bool is_second(int e) { return ROPE_INTERLEAVED ? (e - ROPE_START) % 2 : e - ROPE_START >= ROPE_PAIRS; }
  DEVICE static int pair_of(int e) { return ROPE_INTERLEAVED ? (e - ROPE_START) / 2 : e - ROPE_START - is_second(e) * ROPE_PAIRS; }
  DEVICE static int partner_of(int e) {
    const int distance = ROPE_INTERLEAVED ? 1 : ROPE_PAIRS;
    return !turns(e) ? e : is_second(e) ? e - distance : e + distance;
  }

  template <class T> DEVICE void load(const T* head) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int e = element(i);
      own[i] = e < KEY_DIM ? widen(head[e]) : 0.0f;
      partner[i] = e < KEY_DIM ? widen(head[partner_of(e)]) : 0.0f;
    }
  }

  DEVICE void normalise(Norm norm) {
    if (!norm.gain) return;
    Head gain;
    gain.load(norm.gain);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) squares = fmaf(own[i], own[i], squares);
    const float factor = inverse_rms(warp_reduce_sum(squares), KEY_DIM, norm.eps);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      own[i] = own[i] * factor * gain.own[i];
      partner[i] = partner[i] * factor * gain.partner[i];
    }
  }

  DEVICE void rotate(const Rotation* by) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int e = element(i);
      if (!turns(e)) continue;
      const Rotation turn = by[pair_of(e)];
      own[i] = fmaf(own[i], turn.cos, (is_second(e) ? partner[i] : -partner[i]) * turn.sin);
    }
  }

  // Brings the elements at `first..end` into the range of int8, and gives their scale. They go through an activation
  // first, as they do when the turn is a kernel of its own.
  template <class Activation> DEVICE float fit_int8(int first, int end) {
    const auto within = [&](int i) { return element(i) >= first && element(i) < end; };
    float peak = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) peak = fmaxf(peak, within(i) ? fabsf(rounded<Activation>(own[i])) : 0.0f);
    const float scale = int8_scale(peak);
#pragma unroll
    for (int i = 0; i < EACH; i++) own[i] = within(i) ? rounded<Activation>(own[i]) / scale : own[i];
    return scale;
  }

  template <class T> DEVICE void store(T* head) const {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      if (element(i) < KEY_DIM) assign(head[element(i)], own[i]);
    }
  }
};
#endif
