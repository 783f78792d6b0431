// Runs a step of a few rows as one persistent kernel, with one block on every SM. What would have been
// launches are its phases, and a barrier across the whole grid separates each from the next.
//
// Such a step is bound by memory bandwidth, so the aim is that the memory never rests. Most weights don't
// depend on the step, so a producer warp copies them into a ring in shared memory without waiting for the
// grid barriers, and the consumers catch up after each one. For the idea, see "Look Ma, No Bubbles!"
// (https://hazyresearch.stanford.edu/blog/2025-05-27-no-bubbles).
//
// A block has four kinds of warp. This is one phase, with time running downwards. A barrier in brackets is
// used only by the phases that need it, and a phase whose input is forwarded waits for PHASE_START later.
//
//   consumers            control warp              prefetch warp         weight producer
//   (CONSUMER_WARPS)          |                         |                       |
//       |                grid barrier              `prefetch`           copies the weights,
//   `run` begins              |                         |               as many phases ahead
//       +<---[prefetched]-----|-------------------------+               as the ring can hold
//       +<--- PHASE_START ----+                         .                       |
//       +<---[table_free]-----|-------------------------------------------------+
//   sorts the items           |                         .                       |
//       +---[table_filled]--->+------------------------------------------------>+
//       |                     |                         .                       |
//   reads the ring <---- `produce_inputs`               .                       |
//       |                loads the next descriptor      .                       |
//       +----- PHASE_END -----+                         .                       |
//       |                     +-[PREFETCH_BUFFER_FREE]--+                       |
//       v                     v                         v                       v
//
// Dynamic shared memory holds these, each as large as the most that any phase needs:
//
//   0                     routing_start   prefetch_start    ring_start
//   +---------------------+---------------+-----------------+---------+---------+-----+
//   | the running phase's | routing table | prefetch buffer | stage 0 | stage 1 | ... |
//   +---------------------+---------------+-----------------+---------+---------+-----+
//
// A variant is a phase's source with one set of macros, and many phases share each. The host puts the
// variants before this file, each in a namespace of its own, and lists their types as `Variants`.
//
// Defines: those of phase.cuh; FORWARDING_BUFFERS and FORWARDING_BUFFER_BYTES.

HOST_STRUCT(SharedLayout);

// A barrier in global memory for the control warps of all the blocks.
struct GridBarrier {
    HOST_FIELDS(GridBarrier);

    DEVICE void arrive() {
        if (lane_id() == 0)
            asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(&arrivals) : "memory");
    }

    // Waits until every block has arrived `times` times.
    DEVICE void wait(u32 times) {
        if (lane_id() == 0) {
            u32 seen = 0;
            while (seen < times * gridDim.x) {
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(&arrivals) : "memory");
            }
        }
        __syncwarp();
    }

    // Each block calls this when it has no more use for the barrier, and the last one resets it.
    DEVICE void depart() {
        if (lane_id() != 0) return;
        const u32 last = gridDim.x - 1;
        if (atomicInc(&departures, last) == last) arrivals = 0;
    }
};

HOST_STRUCT(MegakernelArgs);

// The warps that follow the consumers in a block.
enum WarpRole { WEIGHT_PRODUCER_WARP = CONSUMER_WARPS, PREFETCH_WARP, CONTROL_WARP, BLOCK_WARPS };

__shared__ Ring ring;
__shared__ SharedLayout layout;
// Copies of descriptors: of this phase and the next for the consumers and the control warp, and of the phase
// that each of the other two warps has reached.
__shared__ PhaseDescriptor staged_descriptors[2], producer_descriptor, prefetcher_descriptor;

DEVICE PhaseDescriptor& staged_descriptor(int phase) {
    return staged_descriptors[phase % 2];
}

// Brings the descriptors to shared memory in order, for a whole warp. It loads each a phase before it is
// needed, to hide the latency.
//
// A phase has two, for the earlier and the later blocks, which differ where two launches run side by side.
// Each half of the warp loads one.
struct DescriptorReader {
    static constexpr int HALF_WARP = WARP_SIZE / 2, PARTS = sizeof(PhaseDescriptor) / sizeof(uint4);
    static_assert(PARTS <= HALF_WARP && OFFSET_OF(PhaseDescriptor, first_block) == 0);

    const PhaseDescriptor* next;
    int phases_left;
    uint4 own_part;

    DEVICE DescriptorReader(const PhaseDescriptor* phases, int count)
        : next(phases + lane_id() / HALF_WARP), phases_left(count) {
        load_next();
    }

    DEVICE const PhaseDescriptor& read_into(PhaseDescriptor& to) {
        __syncwarp();
        const int half = blockIdx.x >= __shfl_sync(ALL_LANES, own_part.x, HALF_WARP);
        if (part() < PARTS && lane_id() / HALF_WARP == half) ((uint4*)&to)[part()] = own_part;
        __syncwarp();
        next += 2;
        if (--phases_left > 0) load_next();
        return to;
    }

private:
    DEVICE static int part() {
        return lane_id() % HALF_WARP;
    }

    DEVICE void load_next() {
        if (part() < PARTS) own_part = __ldg((const uint4*)next + part());
    }
};

DEVICE Pipeline pipeline_at(RingCursor cursor) {
    DYNAMIC_SHARED(shared);
    return {
        *keep_in_register(&ring),
        keep_in_register(shared + layout.routing_start),
        keep_in_register(shared + layout.prefetch_start),
        keep_in_register(shared + layout.ring_start),
        layout.stage_count,
        layout.stage_bytes,
        cursor,
    };
}

// The control warp tells the prefetch warp that a phase has finished with the buffer.
DEVICE void return_prefetch_buffer() {
    barrier_sync<PREFETCH_BUFFER_FREE, 2 * WARP_SIZE>();
}

// If this were inlined, the invariants of every variant would be hoisted out of the loop over phases, and
// would leave no registers to work in.
template <class Phase>
__device__ __noinline__ RingCursor run_phase(int phase, RingCursor cursor) {
    Pipeline pipeline = pipeline_at(cursor);
    Phase::run(staged_descriptor(phase), pipeline);
    return pipeline.cursor;
}

DEVICE void consumer_loop(int phase_count) {
    RingCursor cursor;
    for (int i = 0; i < phase_count; i++) {
        Variants::dispatch(staged_descriptor(i),
                           [&](auto phase) { cursor = run_phase<decltype(phase)>(i, cursor); });
        barrier_sync<PHASE_END, CONSUMER_AND_CONTROL_THREADS>();
    }
}

DEVICE void weight_producer_loop(DescriptorReader reader, int phase_count) {
    Pipeline pipeline = pipeline_at({});
    for (int i = 0; i < phase_count; i++) {
        const PhaseDescriptor& descriptor = reader.read_into(producer_descriptor);
        Variants::dispatch(descriptor, [&](auto phase) {
            if (phase.ROUTED && descriptor.routing != NEVER_ROUTES) {
                handovers.table_free.arrive();
                handovers.table_filled.wait(descriptor.parity);
            }
            phase.produce_weights(descriptor, pipeline);
        });
    }
}

DEVICE void prefetch_loop(DescriptorReader reader, int phase_count) {
    const Pipeline pipeline = pipeline_at({});
    for (int i = 0; i < phase_count; i++) {
        const PhaseDescriptor& descriptor = reader.read_into(prefetcher_descriptor);
        Variants::dispatch(descriptor, [&](auto phase) {
            if (!phase.PREFETCHES) return;
            phase.prefetch(descriptor, pipeline.prefetch_buffer);
            handovers.prefetched.arrive();
            return_prefetch_buffer();
        });
    }
}

// Waits until every block has finished the `index` earlier phases, and lets the consumers go on.
DEVICE void start_phase(int index, GridBarrier& grid_barrier) {
    grid_barrier.wait(index);
    barrier_arrive<PHASE_START, CONSUMER_AND_CONTROL_THREADS>();
#if HOPPER
    // The TMA is about to read what other blocks have stored.
    asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

// Clears the copy that a phase received. Every block must have finished that phase.
DEVICE void clear_input_of(int phase, const MegakernelArgs& args) {
    u8* buffer = args.forwarding_buffers + phase % FORWARDING_BUFFERS * FORWARDING_BUFFER_BYTES;
    clear_forwarded((uint4*)buffer, staged_descriptor(phase).received_bytes);
}

DEVICE void control_loop(const MegakernelArgs& args, DescriptorReader reader) {
    GridBarrier& grid_barrier = *args.grid_barrier;
    Pipeline pipeline = pipeline_at({});
    for (int i = 0; i < args.phase_count; i++) {
        const bool is_last = i + 1 == args.phase_count;
        bool has_started = false, has_prefetched = false;
        const auto start = [&] {
            if (!has_started) start_phase(i, grid_barrier);
            has_started = true;
        };
        Variants::dispatch(staged_descriptor(i), [&](auto phase) {
            phase.produce_inputs(staged_descriptor(i), pipeline, start);
            has_prefetched = phase.PREFETCHES;
        });
        start();
        if (i > 0) clear_input_of(i - 1, args);
        if (!is_last) reader.read_into(staged_descriptor(i + 1));
        barrier_sync<PHASE_END, CONSUMER_AND_CONTROL_THREADS>();
        if (!is_last) grid_barrier.arrive();
        if (has_prefetched) return_prefetch_buffer();
    }
    grid_barrier.depart();
}

GLOBAL_KERNEL(BLOCK_WARPS* WARP_SIZE, 1)
megakernel(const MegakernelArgs args, const PhaseDescriptor* phases) {
    DescriptorReader reader(phases, args.phase_count);
    // Different warps fill these, so that their loads overlap. `ring.init` then syncs the block.
    if (threadIdx.x == 0) layout = args.layout;
    if (warp_id() == CONTROL_WARP) reader.read_into(staged_descriptor(0));
    if (threadIdx.x == 2 * WARP_SIZE) handovers.init();
    ring.init(CONSUMER_WARPS, WARP_SIZE);

    if (uniform_warp_id() < CONSUMER_WARPS) {
        consumer_loop(args.phase_count);
    } else if (uniform_warp_id() == WEIGHT_PRODUCER_WARP) {
        weight_producer_loop(reader, args.phase_count);
    } else if (uniform_warp_id() == PREFETCH_WARP) {
        prefetch_loop(reader, args.phase_count);
    } else {
        control_loop(args, reader);
    }
}
