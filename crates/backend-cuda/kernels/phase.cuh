// What a phase of chain.cu is, and what it may use.
//
// A phase is a struct with a function for each kind of warp. `run` must call `await_phase` exactly
// once in every worker thread, and until then may touch nothing that this step computes.
//
// Defines: WORKER_WARPS.
#pragma once
#include "gate.cuh"
#include "ring.cuh"
#include "step.cuh"

constexpr int WORKERS = WORKER_WARPS * WARP_SIZE;

// A launch that has become a phase.
struct alignas(16) Record {
  u16 variant, threads;
  u16 grid[3];
  alignas(16) u8 args[192];
};

// The workers and the warp that leads them meet at these.
DEVICE void end_phase() { asm volatile("bar.sync 12, %0;" :: "n"(WORKERS + WARP_SIZE) : "memory"); }
DEVICE void open_phase() { asm volatile("bar.arrive 13, %0;" :: "n"(WORKERS + WARP_SIZE) : "memory"); }
DEVICE void await_phase() { asm volatile("bar.sync 13, %0;" :: "n"(WORKERS + WARP_SIZE) : "memory"); }

// One warp's place in the ring, which runs on from phase to phase.
struct Feed {
  Ring& ring;
  // Shared memory that only the scout and scouted phases use.
  u8* kept;
  u8* start;
  int stages, stage_bytes;
  Cursor at;

  DEVICE u8* stage() const { return start + at.stage * stage_bytes; }
  DEVICE void advance() { at.advance(stages); }

  // Waits until at most one earlier stage of weights is on its way. Two keep the memory busy, and more only make
  // a queue, in which the barriers and the inputs then wait.
  DEVICE void pace() const {
    const int in_flight = min(2, stages);
    const bool last_lap = at.stage < in_flight;
    ring.await_full(WEIGHTS, {at.stage - in_flight + last_lap * stages, at.lap ^ last_lap});
  }
};

// What a phase need not define.
struct BasePhase {
  // Whether `stream_weights` must wait for the phases before, rather than run ahead of them.
  static constexpr bool WEIGHTS_DEPEND = false;
  // Whether `scout` has anything to do. It may start as soon as the last such phase has ended.
  static constexpr bool SCOUTED = false;
  DEVICE static void scout(const Record&, u8* kept) {}
  DEVICE static void stream_weights(const Record&, Feed&) {}
  DEVICE static void stream_inputs(const Record&, Feed&) {}
};

// An ordinary kernel that is compiled in this namespace sees these in place of the built-in names, and so can
// run as a phase unchanged. No thread of it may return while others still have a barrier to reach.
namespace guest {
__shared__ uint3 blockIdx, blockDim, gridDim;
DEVICE void __syncthreads() { sync_first(blockDim.x); }
DEVICE void await_inputs() {}
DEVICE void start_next_kernel() {}

// Reads a kernel's parameters, each at its natural alignment.
struct Reader {
  const u8* args;
  int at = 0;
  template <class T> DEVICE const T& next() {
    at = (at + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    return *(const T*)(args + at - sizeof(T));
  }
};

template <auto ENTRY> struct Guest : BasePhase {
  // Braces evaluate in order, which a call's parentheses need not.
  struct Call {
    template <class... P> DEVICE Call(const P&... parameters) { ENTRY(parameters...); }
  };
  template <class... P> DEVICE static void call(void (*)(P...), Reader reader) { Call{reader.next<P>()...}; }

  DEVICE static void run(const Record& record, Feed&) {
    const u32 x = record.grid[0], y = record.grid[1], z = record.grid[2];
    const auto become = [&](u32 block) {
      if (threadIdx.x == 0) blockIdx = {block % x, block / x % y, block / x / y}, blockDim = {record.threads, 1, 1}, gridDim = {x, y, z};
    };
    become(::blockIdx.x);
    await_phase();
    for (u32 block = ::blockIdx.x; block < x * y * z; block += ::gridDim.x) {
      if (block != ::blockIdx.x) {
        sync_first(WORKERS);
        become(block);
        sync_first(WORKERS);
      }
      if (threadIdx.x < record.threads) call(ENTRY, Reader{record.args});
    }
  }
};
}  // namespace guest
