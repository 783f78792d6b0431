// A matmul in plain f32 arithmetic, for any GPU.
//
// A block takes one row of tiles and up to ITEMS items. Its warps share out the tiles, and their partial sums
// meet in shared memory:
//
//     the row of tiles   | warp 0 | warp 1 | ... | warp WARPS - 1 | warp 0 | ...
//
// Defines: those of matmul.cuh; X, the input's type; WARPS; ITEMS, which is 1 for a stack.
#include "matmul.cuh"

HOST_STRUCT(MatmulArgs);

constexpr int THREADS = WARPS * WARP_SIZE;

// Adds this lane's share of a tile, times an input, to the sums of its upper and its lower row.
DEVICE void accumulate(const float (&weights)[PAIRS][2], const X* input, int chunk, int cols,
                       float (&sums)[2]) {
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
#pragma unroll
        for (int second = 0; second < 2; second++) {
            const int col = chunk * TILE_COLS + pair_col(lane_id(), p) + second;
            float& sum = sums[pair_half(p)];
            if (col < cols) sum = fmaf(weights[p][second], widen(input[col]), sum);
        }
    }
}

// Neighbouring blocks take the same row of tiles for different items, so that they share it in the cache.
KERNEL(THREADS) matmul(MatmulArgs args) {
    __shared__ float warp_sums[WARPS][ITEMS][TILE_ROWS];
    await_previous_kernel();
    const TiledMatrix& w = args.w;
    const Slots& slots = args.slots;
    const int lane = lane_id();
    const int groups = ceil_div(args.items, ITEMS);
    const int tile_row = blockIdx.x / groups;
    const int first_item = blockIdx.x % groups * ITEMS;
    const int matrix = slots.matrix(first_item);

    float sums[ITEMS][2] = {};
    for (int chunk = warp_id(); chunk < w.chunks; chunk += WARPS) {
        float weights[PAIRS][2];
        decode(w.tile(matrix * w.tile_rows() + tile_row, chunk), lane, weights);
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            if (first_item + i >= args.items) break;
            accumulate(weights, slots.input(args.x, first_item + i), chunk, args.cols, sums[i]);
        }
    }

#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float sum = warp_reduce_sum<TileSquare::ROW_LANES>(sums[i][half]);
            if (lane % TileSquare::ROW_LANES == 0) warp_sums[warp_id()][i][pair_row(lane, half)] = sum;
        }
    }
    __syncthreads();

    // Now a thread takes one feature of one item.
    const int i = threadIdx.x / TILE_ROWS;
    const int feature = threadIdx.x % TILE_ROWS;
    const int item = first_item + i;
    float sum[1] = {};
    if (i < ITEMS) {
        for (int warp = 0; warp < WARPS; warp++) {
            sum[0] += warp_sums[warp][i][feature];
        }
    }
    const bool exists = i < ITEMS && item < args.items;
    OutputFragment<1> output;
    output.load(args.epilogue,
                {slots.row(item), slots.slot(item), matrix, tile_row * TILE_ROWS + feature, exists});
    output.store(args.epilogue, sum, 1.0f);
}
