// Copies pieces of up to 32 rows, which may lie anywhere, to shared memory.
//
// For pieces this short `cp_async` is quicker than the TMA. One warp makes all the copies, so every
// instruction counts: the addresses are worked out once, and serve for each piece of the same rows.
#ifndef ROW_GATHER_CUH
#define ROW_GATHER_CUH
#include "ptx.cuh"

template <int ROWS, int MAX_PIECE_BYTES>
class RowGather {
    static constexpr int ROW_VECTORS = MAX_PIECE_BYTES / CP_ASYNC_BYTES;
    // One instruction of the warp copies a piece of this many rows.
    static constexpr int PASS_ROWS = WARP_SIZE / ROW_VECTORS;
    static constexpr int PASSES = ceil_div(ROWS, PASS_ROWS);
    static_assert(PASS_ROWS > 0);

    const u8* base;
    // From `base` to the start of this lane's row in each pass.
    u32 row_offsets[PASSES];
    int rows;

    DEVICE static int row_of(int pass) {
        return pass * PASS_ROWS + lane_id() / ROW_VECTORS;
    }

public:
    // Lane l gives the address of row l, which must be less than 4 GiB after `base`.
    DEVICE RowGather(const void* base, const void* own_row, int rows) : base((const u8*)base), rows(rows) {
        const u32 own_offset = (const u8*)own_row - this->base;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            row_offsets[pass] = __shfl_sync(ALL_LANES, own_offset, row_of(pass));
        }
    }

    // Starts copying `bytes` of each row, from its byte `first`. A pitch is the bytes from one row to the
    // next.
    DEVICE void start(u8* to, int to_pitch, int first, int bytes) const {
        const int at = lane_id() % ROW_VECTORS * CP_ASYNC_BYTES;
        if (at >= bytes || lane_id() >= PASS_ROWS * ROW_VECTORS) return;
        const u8* from = base + first + at;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (row_of(pass) < rows) cp_async(to + row_of(pass) * to_pitch + at, from + row_offsets[pass]);
        }
    }
};
#endif
