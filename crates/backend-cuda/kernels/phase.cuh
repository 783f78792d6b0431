// What a phase of the megakernel is, and what it may use. megakernel.cu describes the warps that run it.
//
// Defines: those of ring.cuh; CONSUMER_WARPS.
#ifndef PHASE_CUH
#define PHASE_CUH
#include "ring.cuh"

constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;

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
enum MegakernelBarrier { PHASE_END = 12, PHASE_START = 13, ROUTING = 14, PREFETCH_HANDOVER = 15 };
constexpr int CONSUMER_AND_CONTROL_THREADS = CONSUMER_THREADS + WARP_SIZE;

// Waits until every block has finished every earlier phase.
DEVICE void wait_for_phase_start() {
    barrier_sync<PHASE_START, CONSUMER_AND_CONTROL_THREADS>();
}

// The consumers, the weight producer and the control warp wait for each other.
DEVICE void sync_routing() {
    barrier_sync<ROUTING, CONSUMER_AND_CONTROL_THREADS + WARP_SIZE>();
}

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
    DEVICE void push_weights(RowCopy copy, int max_in_flight) {
        copy.to = stage();
        ring.wait_empty(cursor);
        throttle_weights(max_in_flight);
        ring.fill(WEIGHTS, cursor.stage, copy);
        advance();
    }
};

// A phase is a type with a function for each kind of warp. It derives from this one, which gives the
// defaults, and adds the consumers' function:
//
//   DEVICE static void run(const PhaseDescriptor&, Pipeline&);
//
// Every consumer thread must call `wait_for_phase_start` exactly once in `run`. Until then it may not touch
// anything that this step computes.
struct BasePhase {
    // Whether a router decides which weights to read. Then `run` fills the routing table between two calls of
    // `sync_routing`, unless the descriptor says that the previous phase left the same one.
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
