// Passes a phase's results to the next phase ahead of the grid barrier between them.
//
// Behind the barrier, a result takes four trips through the memory system to reach the next phase: the fence,
// the arrival, the poll and the copy. So the sender also stores a forwarded copy, which shows by itself
// whether it has arrived, and the receiver starts on that while the barrier is still under way:
//
//   sender     | multiply | store and send | fence | arrive |
//   receiver                               | receive | multiply | wait for the barrier | store and send |
//
// A copy holds the complement of each bf16, which is zero only for a NaN that no conversion makes. It starts
// as zeros, and the phase after the receiver clears it again. So three buffers are used in turn.
//
// NCCL's low-latency protocol does without fences in the same way: https://arxiv.org/abs/2507.04786
#ifndef FORWARDING_CUH
#define FORWARDING_CUH
#include "ptx.cuh"

// Where the forwarded copy of a value lies. It has the value's own layout, and its functions take addresses
// in the value itself.
struct ForwardedCopy {
    HOST_FIELDS(ForwardedCopy);

    DEVICE bool exists() const {
        return offset != 0;
    }

    // Sends one, two or four bf16 that are being stored at `at`, if the copy exists.
    template <class Values>
    DEVICE void send(const void* at, Values values) const {
        u64 bits = 0;
        memcpy(&bits, &values, sizeof(values));
        if (!exists()) return;
        asm volatile("st.relaxed.gpu.global.b%2 [%0], %1;"
                     :
                     : "l"((const u8*)at + offset), "l"(~bits), "n"(8 * sizeof(values))
                     : "memory");
    }

    // Waits for pieces of some rows, and copies them to shared memory. A whole warp calls this, and all its
    // lanes call `piece_at(row)` together.
    template <int MAX_ROWS, int MAX_PIECE_BYTES, class PieceAt>
    DEVICE void receive(u8* to, int to_pitch, PieceAt piece_at, int rows, int piece_bytes) const {
        constexpr int ROW_VECTORS = MAX_PIECE_BYTES / sizeof(uint4);
        // A lane polls this many vectors at once, so that their loads overlap.
        constexpr int MAX_BATCH = 8;
        constexpr int LANE_VECTORS = ceil_div(MAX_ROWS * ROW_VECTORS, WARP_SIZE);
        constexpr int BATCH = LANE_VECTORS < MAX_BATCH ? LANE_VECTORS : MAX_BATCH;
#pragma unroll 1
        for (int first = 0; first < rows * ROW_VECTORS; first += BATCH * WARP_SIZE) {
            const auto index_of = [&](int i) { return u32(first + i * WARP_SIZE + lane_id()); };
            const auto row_of = [&](int i) -> int { return index_of(i) / ROW_VECTORS; };
            const auto byte_of = [&](int i) -> int { return index_of(i) % ROW_VECTORS * sizeof(uint4); };
            const auto is_wanted = [&](int i) { return row_of(i) < rows && byte_of(i) < piece_bytes; };
            const u8* from[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                from[i] = (const u8*)piece_at(row_of(i)) + byte_of(i) + offset;
            }
            uint4 seen[BATCH];
            wait_for_all(from, is_wanted, seen);
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const uint4 values = {~seen[i].x, ~seen[i].y, ~seen[i].z, ~seen[i].w};
                if (is_wanted(i)) *(uint4*)(to + row_of(i) * to_pitch + byte_of(i)) = values;
            }
            __syncwarp();
        }
    }

private:
    // This is zero once all eight values have arrived. Only a zero gains its high bit by being decremented.
    DEVICE static u32 missing_values(uint4 seen) {
        const auto gained_bits = [](u32 pair) { return (pair - 0x00010001) & ~pair; };
        return (gained_bits(seen.x) | gained_bits(seen.y) | gained_bits(seen.z) | gained_bits(seen.w)) &
               0x80008000;
    }

    template <int COUNT, class IsWanted>
    DEVICE static void wait_for_all(const u8* (&from)[COUNT], IsWanted is_wanted, uint4 (&seen)[COUNT]) {
        memset(seen, 0xff, sizeof(seen));
        u32 missing;
        do {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                if (is_wanted(i)) seen[i] = poll(from[i]);
            }
            missing = 0;
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                missing |= missing_values(seen[i]);
            }
        } while (missing);
    }
};

// Clears the start of a buffer. One warp of every block calls this.
DEVICE void clear_forwarded(uint4* buffer, u32 bytes) {
#pragma unroll 1
    for (u32 i = blockIdx.x * WARP_SIZE + lane_id(); i < bytes / sizeof(uint4); i += gridDim.x * WARP_SIZE) {
        buffer[i] = {};
    }
}
#endif
