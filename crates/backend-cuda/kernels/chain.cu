// Runs a step of a few rows as one kernel, with a block on every SM. What would be launches are its phases, with a
// barrier across the whole grid after each.
//
// The point is that the memory never rests. Weights don't depend on the step, so the streamer, a warp, brings them
// into a ring in shared memory without regard for the barriers, and the workers catch up after each. The leader takes
// the block through the barriers and streams each phase's inputs. The scout prepares the next attention.
//
// Defines: those of phase.cuh; RECORDS, the most phases; EACH_VARIANT(X), which gives X each variant's number and
// its phase. The host puts the variants' source before this file.

struct Records { Record at[RECORDS]; };

// Both are zero between launches.
struct GridBarrier {
  u32 arrivals, leavers;

  // Waits until every block has been here `times` times.
  DEVICE void cross(u32 times) {
    if (lane_id() == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(&arrivals) : "memory");
      for (u32 seen = 0; seen < times * gridDim.x;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(&arrivals) : "memory");
      }
    }
    __syncwarp();
  }

  DEVICE void leave() {
    if (lane_id() == 0 && atomicInc(&leavers, gridDim.x - 1) == gridDim.x - 1) arrivals = 0;
  }
};

// The leader and one other warp wait for each other.
DEVICE void meet_streamer() { asm volatile("bar.sync 14, %0;" :: "n"(2 * WARP_SIZE) : "memory"); }
DEVICE void meet_scout() { asm volatile("bar.sync 15, %0;" :: "n"(2 * WARP_SIZE) : "memory"); }

// Calls `visit` with a value of the record's phase type.
template <class Visit> DEVICE void with_phase(const Record& record, Visit visit) {
#define VISIT(number, Phase) if (record.variant == number) return visit(Phase{});
  EACH_VARIANT(VISIT)
}

__shared__ Ring ring;
// Dynamic shared memory is what any phase may use, then what the scout keeps, then the ring.
struct Layout { int kept_start, ring_start, stages, stage_bytes; };
__shared__ Layout layout;
// The workers' copies of this phase's record and the next's.
__shared__ Record current[2];

DEVICE Feed feed_at(Cursor at) {
  DYNAMIC_SHARED(shared);
  return {*pinned(&ring), pinned(shared + layout.kept_start), pinned(shared + layout.ring_start), layout.stages, layout.stage_bytes, at};
}

DEVICE void stage_record(const Records& records, int phase) {
  typedef Pack<u32, 4> Piece;
  if (lane_id() >= sizeof(Record) / sizeof(Piece)) return;
  ((Piece*)&current[phase % 2])[lane_id()] = ((const Piece*)&records.at[phase])[lane_id()];
}

// Inlined, every variant's invariants would be hoisted out of the loop over phases, leaving no registers to work in.
template <class Phase> __device__ __noinline__ Cursor run_phase(int phase, Cursor at) {
  Feed feed = feed_at(at);
  Phase::run(current[phase % 2], feed);
  return feed.at;
}

DEVICE void work(int phases) {
  Cursor at;
  for (int i = 0; i < phases; i++) {
    with_phase(current[i % 2], [&](auto phase) { at = run_phase<decltype(phase)>(i, at); });
    end_phase();
  }
}

DEVICE void stream(const Records& records, int phases) {
  Feed feed = feed_at({});
  for (int i = 0; i < phases; i++) {
    with_phase(records.at[i], [&](auto phase) {
      if (phase.WEIGHTS_DEPEND) meet_streamer();
      phase.stream_weights(records.at[i], feed);
    });
  }
}

DEVICE void scout(const Records& records, int phases) {
  const Feed feed = feed_at({});
  for (int i = 0; i < phases; i++) {
    with_phase(records.at[i], [&](auto phase) {
      if (!phase.SCOUTED) return;
      phase.scout(records.at[i], feed.kept);
      // Once as the phase begins, and once as it ends.
      meet_scout();
      meet_scout();
    });
  }
}

DEVICE void lead(const Records& records, int phases, GridBarrier& barrier) {
  Feed feed = feed_at({});
  for (int i = 0; i < phases; i++) {
    with_phase(records.at[i], [&](auto phase) {
      if (i > 0) barrier.cross(i);
      if (phase.SCOUTED) meet_scout();
      open_phase();
      if (phase.WEIGHTS_DEPEND) meet_streamer();
#if HOPPER
      // The copy engine is about to read what other blocks stored.
      asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
      phase.stream_inputs(records.at[i], feed);
      if (i + 1 < phases) stage_record(records, i + 1);
      end_phase();
      if (phase.SCOUTED) meet_scout();
    });
  }
  barrier.leave();
}

KERNEL(WORKERS + 3 * WARP_SIZE, 1) chain(GridBarrier* barrier, int phases, Layout sizes, const __grid_constant__ Records records) {
  if (threadIdx.x == 0) layout = sizes;
  if (warp_id() == 1) stage_record(records, 0);
  ring.init(WORKER_WARPS);
  if (uniform_warp_id() < WORKER_WARPS) work(phases);
  else if (uniform_warp_id() == WORKER_WARPS) stream(records, phases);
  else if (uniform_warp_id() == WORKER_WARPS + 1) scout(records, phases);
  else lead(records, phases, *barrier);
}
