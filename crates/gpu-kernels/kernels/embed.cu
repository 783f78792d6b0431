// Looks up each token's row. Four lanes hold a row of a tile, so four threads read each.
#include "step.cuh"
#include "tile.cuh"

KERNEL(256) embed(const Row* rows, const u32* chosen, TiledMatrix table, float scale, Rows<float> y) {
  await_previous_kernel();
  u32 token = rows[blockIdx.x].token;
  if (token & CHOSEN) token = chosen[token & ~CHOSEN];
  if (token >= table.rows) token = 0;

  const int lane = token % 8 * 4 + threadIdx.x % 4, half = token / 8 % 2;
  for (int chunk = threadIdx.x / 4; chunk < table.chunks; chunk += blockDim.x / 4) {
    float values[PAIRS][2];
    decode(table.tile(token / TILE_ROWS, chunk), lane, values);
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
#pragma unroll
      for (int second = 0; second < 2; second++) {
        const int col = chunk * TILE_COLS + pair_col(lane, p) + second;
        if (pair_half(p) == half && col < y.width) y[blockIdx.x][col] = values[p][second] * scale;
      }
    }
  }
}
