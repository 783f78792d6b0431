// The barriers of a ring buffer in shared memory, which is what CUTLASS calls a pipeline.
//
// Each stage of the ring has two parts, weights and inputs. One producer warp fills each part, and the
// consumer warps read both. The parts have separate barriers because the weights may arrive long before the
// inputs have been computed.
//
//   weight producer ---- copy ----> full[WEIGHTS][stage] --+
//          ^                                               +--> consumers wait, multiply and release
//   input producer ----- copy ----> full[INPUTS][stage] ---+                              |
//          ^                                                                              |
//          +---------- both wait -- empty[stage] <------- one arrival for each warp ------+
//
// On Hopper the copies are done by the Tensor Memory Accelerator (TMA), and elsewhere by `cp_async`.
//
// Defines: MAX_STAGES.
#ifndef RING_CUH
#define RING_CUH
#include "mbarrier.cuh"

// A warp's position in the ring.
struct RingCursor {
    int stage = 0;
    // Of the number of times that the warp has gone round.
    int parity = 0;

    DEVICE void advance(int stage_count) {
        if (++stage == stage_count) {
            stage = 0;
            parity ^= 1;
        }
    }
};

enum StagePart { WEIGHTS, INPUTS };

// Some rows of bytes to copy from global to shared memory. A pitch is the bytes from one row to the next.
template <int MAX_ROW_BYTES>
struct RowCopy {
    u8* to;
    int to_pitch;
    const void* from;
    int from_pitch;
    int rows;
    int row_bytes;

    DEVICE int bytes() const {
        return rows * row_bytes;
    }
};

// The whole block calls `init`. Every other function is called by a whole warp.
struct Ring {
    MBarrier full[2][MAX_STAGES];
    MBarrier empty[MAX_STAGES];

    // `input_lanes` is how many lanes report a stage's inputs: one for `fill_from_map`, and otherwise all.
    DEVICE void init(int consumer_warps, int input_lanes) {
        // With the TMA one lane speaks for the weights. With `cp_async` each lane reports its own copies.
        constexpr int WEIGHT_LANES = HOPPER ? 1 : WARP_SIZE;
        // Hopper would run several lanes one by one, each behind a fence, which takes microseconds.
        if (threadIdx.x == 0) {
#pragma unroll
            for (int stage = 0; stage < MAX_STAGES; stage++) {
                full[WEIGHTS][stage].init(WEIGHT_LANES);
                full[INPUTS][stage].init(input_lanes);
                empty[stage].init(consumer_warps);
            }
#if HOPPER
            // Makes the barriers visible to the TMA.
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        }
        __syncthreads();
    }

    DEVICE void wait_full(StagePart part, RingCursor at) {
        full[part][at.stage].wait(at.parity);
    }

    DEVICE void wait_full(RingCursor at) {
        full[WEIGHTS][at.stage].wait_with(full[INPUTS][at.stage], at.parity);
    }

    // Waits until the consumers have released what the stage held. The first time round it returns at once.
    DEVICE void wait_empty(RingCursor at) {
        empty[at.stage].wait(at.parity ^ 1);
    }

    // Says that this consumer warp has finished reading a stage.
    DEVICE void release(int stage) {
        __syncwarp();
        if (lane_id() == 0) empty[stage].arrive();
    }

    // Makes a stage's inputs full with what this warp has stored there.
    DEVICE void commit_stores(int stage) {
        full[INPUTS][stage].arrive();
    }

#if HOPPER
    // Makes a stage's inputs full as soon as the copies that this warp has started are done.
    DEVICE void commit_copies(int stage) {
        full[INPUTS][stage].await_copies();
        full[INPUTS][stage].arrive();
    }

    // Fills one part of a stage.
    template <int MAX_ROW_BYTES>
    DEVICE void fill(StagePart part, int stage, RowCopy<MAX_ROW_BYTES> copy) {
        MBarrier& barrier = full[part][stage];
        const u64 policy = l2_policy(part);
        if (elect_one_lane()) {
            barrier.arrive_and_expect(copy.bytes());
#pragma unroll 2
            for (int row = 0; row < copy.rows; row++) {
                const u32 to = shared_address(copy.to) + row * copy.to_pitch;
                const u8* from = (const u8*)copy.from + row * copy.from_pitch;
                asm volatile(
                    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                    "[%0], [%1], %2, [%3], %4;"
                    :
                    : "r"(to), "l"(from), "r"(copy.row_bytes), "r"(barrier.address()), "l"(policy)
                    : "memory");
            }
        } else if (part == INPUTS) {
            barrier.arrive();
        }
        __syncwarp();
    }

    // Fills one part of a stage with the box of a tensor map that has this corner.
    DEVICE void fill_from_map(StagePart part, int stage, u8* to, const void* map, int3 corner, int bytes) {
        MBarrier& barrier = full[part][stage];
        if (lane_id() == 0) barrier.arrive_and_expect(bytes);
        if (lane_id() != 0) return;
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%2, %3, %4}], [%5];"
            :
            : "r"(shared_address(to)), "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
              "r"(barrier.address())
            : "memory");
    }

private:
    // Weights are read only once, so they should be the first to leave the L2 cache.
    DEVICE static u64 l2_policy(StagePart part) {
        u64 policy;
        if (part == WEIGHTS) {
            asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        } else {
            asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
        }
        return policy;
    }
#else
    // Fills one part of a stage.
    template <int MAX_ROW_BYTES>
    DEVICE void fill(StagePart part, int stage, RowCopy<MAX_ROW_BYTES> copy) {
        constexpr int WARP_BYTES = WARP_SIZE * CP_ASYNC_BYTES;
        // One warp makes all the copies, so it has time for little more than one instruction for each. Within
        // a row, their addresses differ only by constants.
        const int first = lane_id() * CP_ASYNC_BYTES;
        u8* to = copy.to + first;
        const u8* from = (const u8*)copy.from + first;
#pragma unroll(MAX_ROW_BYTES < 4 * WARP_BYTES ? 4 : 1)
        for (int row = 0; row < copy.rows; row++, to += copy.to_pitch, from += copy.from_pitch) {
#pragma unroll
            for (int at = 0; at < MAX_ROW_BYTES; at += WARP_BYTES) {
                if (at < copy.row_bytes - first) cp_async(to + at, from + at);
            }
        }
        full[part][stage].arrive_after_copies();
    }

    // Makes a stage's inputs full as soon as the copies that this warp has started are done.
    DEVICE void commit_copies(int stage) {
        full[INPUTS][stage].arrive_after_copies();
    }
#endif
};
#endif
