// What a phase of the megakernel is, and what it may use. megakernel.cu describes the warps that run it.
//
// Defines: those of ring.cuh; CONSUMER_WARPS.
#ifndef PHASE_CUH
#define PHASE_CUH
#include "forwarding.cuh"
#include "ring.cuh"

constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;

// When a routed phase fills the routing table.
enum RoutingTime { NEVER_ROUTES, ROUTES_AFTER_BARRIER, ROUTES_BEFORE_BARRIER };

// A launch that has become a phase.
struct alignas(16) PhaseDescriptor {
    HOST_FIELDS(PhaseDescriptor);
};

template <class Args>
DEVICE const Args& args_of(const PhaseDescriptor& descriptor) {
    static_assert(sizeof(Args) <= sizeof(descriptor.args));
    return *(const Args*)descriptor.args;
}

// The named barriers at which the control warp meets the others.
enum MegakernelBarrier { PHASE_END = 13, PHASE_START = 14, PREFETCH_BUFFER_FREE = 15 };
constexpr int CONSUMER_AND_CONTROL_THREADS = CONSUMER_THREADS + WARP_SIZE;

// The consumers' side of the grid barrier before a phase.
struct PhaseStart {
    bool has_passed = false;

    // Waits until every block has finished every earlier phase. A warp may call this repeatedly.
    DEVICE void wait() {
        if (!has_passed) barrier_sync<PHASE_START, CONSUMER_AND_CONTROL_THREADS>();
        has_passed = true;
    }
};

// The barriers at which one kind of warp hands a buffer to another. A descriptor has the parity to wait for.
// Every lane arrives for itself, since racecheck doesn't let one lane speak for the accesses of its warp.
struct Handovers {
    // The weight producer has no more use for the routing table, and the consumers have filled it again.
    MBarrier table_free, table_filled;
    MBarrier prefetched;

    // One thread calls this.
    DEVICE void init() {
        table_free.init(WARP_SIZE);
        table_filled.init(CONSUMER_THREADS);
        prefetched.init(WARP_SIZE);
    }
};

__shared__ Handovers handovers;

// One warp's view of the ring and of the prefetch buffer. Its cursor carries on from one phase to the next.
struct Pipeline {
    Ring& ring;
    u8* routing_table;
    u8* prefetch_buffer;
    u8* stages;
    int stage_count, stage_bytes;
    RingCursor cursor;

    DEVICE u8* stage() const {
        return stages + cursor.stage * stage_bytes;
    }

    DEVICE void advance() {
        cursor.advance(stage_count);
    }

    // Waits until another copy of weights may start. A few at a time keep the memory busy. More would only
    // form a queue, in which the grid barrier and the inputs would then have to wait.
    DEVICE void throttle_weights(int max_in_flight) const {
        const int back = min(max_in_flight, stage_count);
        const bool wraps = cursor.stage < back;
        ring.wait_full(WEIGHTS, {cursor.stage - back + wraps * stage_count, cursor.parity ^ wraps});
    }

    // Starts copying weights to the next stage, which sets `copy.to`, and moves on.
    template <int MAX_ROW_BYTES>
    DEVICE void push_weights(RowCopy<MAX_ROW_BYTES> copy, int max_in_flight) {
        copy.to = stage();
        ring.wait_empty(cursor);
        throttle_weights(max_in_flight);
        ring.fill(WEIGHTS, cursor.stage, copy);
        advance();
    }

    // Of the first `stages` stages of a phase, those whose inputs come from the forwarded copy. Each consumer
    // warp fills one, and the control warp skips them.
    DEVICE int forwarded_stages(const PhaseDescriptor& descriptor, int stages) const {
        return descriptor.input.exists() ? min(stages, min(stage_count, CONSUMER_WARPS)) : 0;
    }

    // Calls `fill` with the address of this consumer warp's forwarded stage, and marks its inputs full.
    template <class Fill>
    DEVICE void fill_forwarded_stage(Fill fill) const {
        int stage = cursor.stage + warp_id();
        if (stage >= stage_count) stage -= stage_count;
        fill(stages + stage * stage_bytes);
        ring.commit_stores(stage);
    }
};

// A phase is a type with a function for each kind of warp. It derives from this one, which gives the
// defaults, and adds the consumers' function:
//
//   DEVICE static void run(const PhaseDescriptor&, Pipeline&);
//
// Every consumer thread must wait for the `PhaseStart` in `run`. Until then it may write nothing to global
// memory that another phase uses, and of the previous phase's results it may read only the forwarded copy.
struct BasePhase {
    // Whether a router decides which weights to read. Then `run` fills the routing table when the descriptor
    // says so, which it doesn't if the previous phase left the same one.
    static constexpr bool ROUTED = false;
    // Whether `prefetch` does anything. It may start as soon as the previous phase that prefetches has ended.
    static constexpr bool PREFETCHES = false;

    DEVICE static void prefetch(const PhaseDescriptor&, u8* buffer) {}
    DEVICE static void produce_weights(const PhaseDescriptor&, Pipeline&) {}

    // Copies the inputs to the ring. It must call `start` before it reads any, and may do so repeatedly. The
    // first call waits for the grid barrier, which so hides the time of whatever comes before it.
    template <class Start>
    DEVICE static void produce_inputs(const PhaseDescriptor&, Pipeline&, Start start) {}
};

// The phase types of one megakernel, in the order of `PhaseDescriptor::variant`.
template <class... Phases>
struct VariantList {
    // Calls `visit` with a value of the descriptor's phase type.
    template <class Visit>
    DEVICE static void dispatch(const PhaseDescriptor& descriptor, Visit visit) {
        dispatch_from<0, Phases...>(descriptor, visit);
    }

private:
    template <int VARIANT, class Phase, class... Rest, class Visit>
    DEVICE static void dispatch_from(const PhaseDescriptor& descriptor, Visit visit) {
        if (descriptor.variant == VARIANT) return visit(Phase{});
        if constexpr (sizeof...(Rest) > 0) dispatch_from<VARIANT + 1, Rest...>(descriptor, visit);
    }
};
#endif
