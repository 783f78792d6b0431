// A matrix product in plain f32 arithmetic. A block takes one row of tiles and a few items, and its warps take
// that row's tiles in turn.
//
// Defines: those of matmul.cuh; X, the input's type; ITEMS, which is 1 for a stack.
#include "matmul.cuh"

constexpr int WARPS = 8;

KERNEL(WARPS * WARP_SIZE) matmul(TiledMatrix w, Rows<X> x, int cols, Slots slots, int items, Epilogue epilogue) {
  __shared__ float of_warp[WARPS][ITEMS][TILE_ROWS];
  await_previous_kernel();
  const int groups = ceil_div(items, ITEMS), lane = lane_id();
  const int tile_row = blockIdx.x / groups, first_item = blockIdx.x % groups * ITEMS;
  const int matrix = slots.matrix(first_item);

  float sums[ITEMS][2] = {};
  for (int chunk = warp_id(); chunk < w.chunks; chunk += WARPS) {
    float values[PAIRS][2];
    decode(w.tile(matrix * w.tile_rows() + tile_row, chunk), lane, values);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (first_item + i >= items) break;
      const X* input = slots.input(x, first_item + i);
#pragma unroll
      for (int p = 0; p < PAIRS; p++) {
#pragma unroll
        for (int second = 0; second < 2; second++) {
          const int col = chunk * TILE_COLS + pair_col(lane, p) + second;
          if (col < cols) sums[i][pair_half(p)] = fmaf(values[p][second], widen(input[col]), sums[i][pair_half(p)]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float sum = warp_reduce_sum<4>(sums[i][half]);
      if (lane % 4 == 0) of_warp[warp_id()][i][pair_row(lane, half)] = sum;
    }
  }
  __syncthreads();

  const int i = threadIdx.x / TILE_ROWS, item = first_item + i, feature = threadIdx.x % TILE_ROWS;
  float sum[1] = {};
  for (int warp = 0; i < ITEMS && warp < WARPS; warp++) sum[0] += of_warp[warp][i][feature];
  OutputFragment<1> output;
  output.load(epilogue, {slots.row(item), slots.slot(item), matrix, tile_row * TILE_ROWS + feature, i < ITEMS && item < items});
  output.store(epilogue, sum, 1.0f);
}
