// A barrier in shared memory that counts both threads and asynchronous copies.
//
// It completes when the expected arrivals have come, and then starts over. A thread says which completion it
// waits for by its parity: 0 for the first, 1 for the second, 0 for the third, and so on.
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-mbarrier
#ifndef MBARRIER_CUH
#define MBARRIER_CUH
#include "ptx.cuh"

#if HOPPER
// This one suspends the thread for a while, where the other returns at once.
#define MBARRIER_POLL "mbarrier.try_wait"
#else
#define MBARRIER_POLL "mbarrier.test_wait"
#endif

struct MBarrier {
    u64 state;

    DEVICE u32 address() const {
        return shared_address(&state);
    }

    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(address()), "r"(arrivals) : "memory");
    }

    DEVICE void wait(int parity) {
        asm volatile("{ .reg .pred done; again: " MBARRIER_POLL
                     ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                     :
                     : "r"(address()), "r"(parity)
                     : "memory");
    }

    // Waits for this barrier and another. The two polls overlap.
    DEVICE void wait_with(MBarrier& other, int parity) {
        asm volatile("{ .reg .pred own, other; again: " MBARRIER_POLL
                     ".parity.shared.b64 own, [%0], %2; " MBARRIER_POLL
                     ".parity.shared.b64 other, [%1], %2; and.pred own, own, other; @!own bra again; }"
                     :
                     : "r"(address()), "r"(other.address()), "r"(parity)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
                     :
                     : "r"(address())
                     : "memory");
    }

#if HOPPER
    // Makes the barrier also wait for every `cp_async` that this thread has started.
    DEVICE void await_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" : : "r"(address()) : "memory");
    }

    // Arrives, and makes the barrier also wait for this many bytes of TMA copies.
    DEVICE void arrive_and_expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     :
                     : "r"(address()), "r"(bytes)
                     : "memory");
    }
#else
    // Arrives once every `cp_async` that this thread has started is done.
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" : : "r"(address()) : "memory");
    }
#endif
};
#endif
