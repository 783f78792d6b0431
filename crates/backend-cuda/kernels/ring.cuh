// A ring of stages in shared memory, which two warps fill, one with weights and one with inputs, while the others
// consume them.
#pragma once
#include "ptx.cuh"

constexpr int MAX_STAGES = 24;

// A stage, and the parity of the laps made so far.
struct Cursor {
  int stage = 0, lap = 0;
  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, lap ^= 1;
  }
};

// The two halves of a stage.
enum Half { WEIGHTS, INPUTS };

struct Ring {
  u64 full[2][MAX_STAGES], empty[MAX_STAGES];

  // The whole block calls this. `consumers` counts warps.
  DEVICE void init(int consumers) {
    if (threadIdx.x < MAX_STAGES) {
      init(full[WEIGHTS] + threadIdx.x, HOPPER ? 1 : WARP_SIZE);
      init(full[INPUTS] + threadIdx.x, HOPPER ? 1 : WARP_SIZE);
      init(empty + threadIdx.x, consumers);
#if HOPPER
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  // The rest are called by whole warps.
  DEVICE void await_full(Half half, Cursor at) { await(full[half] + at.stage, at.lap); }
  DEVICE void await_full(Cursor at) { await_full(WEIGHTS, at), await_full(INPUTS, at); }
  // On the first lap this returns at once.
  DEVICE void await_empty(Cursor at) { await(empty + at.stage, at.lap ^ 1); }

  DEVICE void mark_empty(int stage) {
    __syncwarp();
    if (lane_id() != 0) return;
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(shared_address(empty + stage)) : "memory");
  }

#if HOPPER
  // Fills half of a stage with `count` runs of `bytes`, a lane each. Weights are read once, so they should be the
  // first to leave the L2 cache.
  DEVICE void fill(Half half, int stage, u8* to, int to_pitch, const void* from, int from_pitch, int count, int bytes) {
    arrive_expecting(full[half] + stage, count * bytes);
    if (lane_id() >= count) return;
    u64 policy;
    if (half == WEIGHTS) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 :: "r"(shared_address(to) + lane_id() * to_pitch), "l"((const u8*)from + lane_id() * from_pitch),
                    "r"(bytes), "r"(shared_address(full[half] + stage)), "l"(policy) : "memory");
  }

  // The same with the box of a tensor map whose corner is at (0, col, row).
  DEVICE void fill_from_map(Half half, int stage, u8* to, const void* map, int col, int row, int bytes) {
    arrive_expecting(full[half] + stage, bytes);
    if (lane_id() != 0) return;
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3}], [%4];"
                 :: "r"(shared_address(to)), "l"(map), "r"(col), "r"(row), "r"(shared_address(full[half] + stage)) : "memory");
  }
#else
  DEVICE void fill(Half half, int stage, u8* to, int to_pitch, const void* from, int from_pitch, int count, int bytes) {
    for (int run = 0; run < count; run++) {
      for (int at = lane_id() * 16; at < bytes; at += WARP_SIZE * 16) {
        copy_16(to + run * to_pitch + at, (const u8*)from + run * from_pitch + at);
      }
    }
    mark_full(half, stage);
  }

  // That half is full as soon as the copies that this warp has started have landed.
  DEVICE void mark_full(Half half, int stage) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(shared_address(full[half] + stage)) : "memory");
  }
#endif

 private:
  DEVICE static void init(u64* barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
  }

#if HOPPER
  DEVICE static void arrive_expecting(u64* barrier, int bytes) {
    if (lane_id() != 0) return;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
  }
#define MBARRIER_POLL "mbarrier.try_wait"
#else
#define MBARRIER_POLL "mbarrier.test_wait"
#endif

  DEVICE static void await(u64* barrier, int parity) {
    asm volatile("{ .reg .pred done; again: " MBARRIER_POLL ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :: "r"(shared_address(barrier)), "r"(parity) : "memory");
  }
};
