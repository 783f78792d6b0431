// Runs a step of a few rows as one kernel, with a block on every SM. What would be launches are its phases, with a
// barrier across the whole grid after each.
//
// The point is that the memory never rests. Weights don't depend on the step, so one warp streams them into a ring
// in shared memory without regard for the barriers, and the workers catch up after each. A second warp takes the
// block through the barriers and streams each phase's inputs. A third, the scout, prepares the next attention.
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

// A phase's number, which one warp of the block tells the others.
struct Progress {
  volatile int phase;

  DEVICE void reach(int reached) {
    __syncwarp();
    __threadfence_block();
    phase = reached;
  }
  DEVICE void await(int wanted, int nap_ns = 20) const {
    while (phase < wanted) __nanosleep(nap_ns);
    __threadfence_block();
  }
};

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

KERNEL(WORKERS + 3 * TEAM, 1) chain(GridBarrier* barrier, int phases, Layout sizes, const __grid_constant__ Records records) {
  // The latest phase that has begun, and the latest that the scout has prepared.
  __shared__ Progress opened, scouted;
  if (threadIdx.x == 0) opened.phase = 0, scouted.phase = -1, layout = sizes;
  if (team_id() == 1) stage_record(records, 0);
  ring.init(WORKER_WARPS);
  Feed feed = feed_at({});

  if (warp_id() < WORKER_WARPS) {
    Cursor at;
    for (int i = 0; i < phases; i++) {
      with_phase(current[i % 2], [&](auto phase) {
        if (phase.SCOUTED) scouted.await(i);
        at = run_phase<decltype(phase)>(i, at);
      });
      end_phase();
    }
  } else if (warp_id() == WORKER_WARPS) {
    for (int i = 0; i < phases; i++) {
      with_phase(records.at[i], [&](auto phase) {
        if (phase.WEIGHTS_DEPEND) opened.await(i);
        phase.stream_weights(records.at[i], feed);
      });
    }
  } else if (warp_id() == WORKER_WARPS + 1) {
    for (int i = 0, free_from = 0; i < phases; i++) {
      with_phase(records.at[i], [&](auto phase) {
        if (!phase.SCOUTED) return;
        opened.await(free_from, 500);
        phase.scout(records.at[i], feed.kept);
        scouted.reach(i);
        free_from = i + 1;
      });
    }
  } else {
    for (int i = 0; i < phases; i++) {
      if (i > 0) barrier->cross(i);
      open_phase();
      opened.reach(i);
#if HOPPER
      // The copy engine is about to read what other blocks stored.
      asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
      with_phase(records.at[i], [&](auto phase) { phase.stream_inputs(records.at[i], feed); });
      if (i + 1 < phases) stage_record(records, i + 1);
      end_phase();
    }
    barrier->leave();
  }
}
