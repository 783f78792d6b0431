// A ring of stages in shared memory, which one warp fills while the others consume them.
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

struct Ring {
  u64 full[MAX_STAGES], empty[MAX_STAGES];

  // The whole block calls this. `consumers` counts warps.
  DEVICE void init(int consumers) {
    if (threadIdx.x < MAX_STAGES) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(full + threadIdx.x)), "r"(HOPPER ? 1 : TEAM));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(empty + threadIdx.x)), "r"(consumers));
#if HOPPER
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  // The rest are called by whole warps.
  DEVICE void await_full(Cursor at) { await(full + at.stage, at.lap); }
  DEVICE void await_empty(Cursor at) { await(empty + at.stage, at.lap ^ 1); }

  DEVICE void mark_empty(int stage) {
    __syncwarp();
    if (lane_id() == 0) arrive(empty + stage);
  }

#if HOPPER
  // Starts a copy that `stage` will wait for. The copy engine leaves the SM's own loads a clear path.
  DEVICE void copy(int stage, void* to, const void* from, int bytes) {
    if (lane_id() != 0) return;
    expect(stage, bytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(full + stage)) : "memory");
  }

  // The same for weights, which are read once and so should be the first to leave the L2 cache.
  DEVICE void stream(int stage, void* to, const void* from, int bytes) {
    if (!EVICT) return copy(stage, to, from, bytes);
    if (lane_id() != 0) return;
    expect(stage, bytes);
    asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], once; }"
                 :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(full + stage)) : "memory");
  }

  // The same for the box of a tensor map whose corner is at (0, col, row).
  DEVICE void copy_box(int stage, void* to, const void* map, int col, int row, int bytes) {
    if (lane_id() != 0) return;
    expect(stage, bytes);
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3}], [%4];"
                 :: "r"(shared_address(to)), "l"(map), "r"(col), "r"(row), "r"(shared_address(full + stage)) : "memory");
  }

  // The stage is full as soon as the copies started so far have landed.
  DEVICE void mark_full(int stage) {
    if (lane_id() == 0) arrive(full + stage);
  }
#else
  DEVICE void copy(int, void* to, const void* from, int bytes) {
    for (int at = lane_id() * 16; at < bytes; at += TEAM * 16) copy_16((u8*)to + at, (const u8*)from + at);
  }
  DEVICE void stream(int stage, void* to, const void* from, int bytes) { copy(stage, to, from, bytes); }
  DEVICE void mark_full(int stage) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(shared_address(full + stage)) : "memory");
  }
#endif

 private:
  DEVICE static void arrive(u64* barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(shared_address(barrier)) : "memory");
  }

#if HOPPER
  DEVICE void expect(int stage, int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" :: "r"(shared_address(full + stage)), "r"(bytes) : "memory");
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
