// Parts of a softmax, and how blocks hand them to each other.
#pragma once
#include "ptx.cuh"

// Two elements of a sum of weighted values, and the weights' total. The weights are relative to 2^top.
struct Part {
  float top = NO_SCORE, total = 0;
  float2 sums = {};
};

template <int N> DEVICE Part merged(const Part (&parts)[N]) {
  Part whole;
#pragma unroll
  for (int i = 0; i < N; i++) whole.top = fmaxf(whole.top, parts[i].top);
#pragma unroll
  for (int i = 0; i < N; i++) {
    const float weight = fast_exp2(parts[i].top - whole.top);
    whole.total = fmaf(weight, parts[i].total, whole.total);
    whole.sums = {fmaf(weight, parts[i].sums.x, whole.sums.x), fmaf(weight, parts[i].sums.y, whole.sums.y)};
  }
  return whole;
}

// Where one block leaves a part for another. Each word is stored plus one, which turns no float that arithmetic
// makes into zero, so the reader sees it arrive with no flag or fence. The reader leaves zeros behind.
struct Mailbox {
  uint4 words;

  DEVICE static uint4 encode(Part part) {
    const auto word = [](float x) { return __float_as_uint(x) + 1; };
    return {word(part.top), word(part.total), word(part.sums.x), word(part.sums.y)};
  }

  // Says whether all of it had arrived.
  DEVICE static bool decode(uint4 seen, Part& part) {
    const auto value = [](u32 word) { return __uint_as_float(word - 1); };
    part = {value(seen.x), value(seen.y), {value(seen.z), value(seen.w)}};
    return min(min(seen.x, seen.y), min(seen.z, seen.w)) != 0;
  }

  DEVICE void send(Part part) { __stcg(&words, encode(part)); }

  DEVICE uint4 peek() const {
    uint4 seen;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(seen.x), "=r"(seen.y), "=r"(seen.z), "=r"(seen.w) : "l"(this) : "memory");
    return seen;
  }
};

// Waits for `count` mailboxes that lie `apart`, and merges their parts into `own`.
DEVICE Part collect(Part own, Mailbox* first, int apart, int count) {
  // Several at once, so that their loads overlap.
  constexpr int RUN = 8;
#pragma unroll 1
  for (; count > 0; count -= RUN, first += RUN * apart) {
    Part parts[RUN + 1] = {own};
    for (bool complete = false; !complete;) {
      uint4 seen[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i++) seen[i] = i < count ? first[i * apart].peek() : Mailbox::encode({});
      complete = true;
#pragma unroll
      for (int i = 0; i < RUN; i++) complete &= Mailbox::decode(seen[i], parts[i + 1]);
    }
    own = merged(parts);
#pragma unroll
    for (int i = 0; i < RUN && i < count; i++) first[i * apart].words = {};
  }
  return own;
}
