// Turns rows as a checkpoint stores them into tiles. A warp packs one tile; what lies past the edge is zero.
#include "tile.cuh"

struct Slab {
  const u8* codes;
  const SCALE* scales;
  const SCALE* biases;
  int rows;  // whole matrices, or part of one from a tile's first row on
  int cols, group, first_tile_row;
};

DEVICE u32 stored_code(const Slab& slab, int row, int col) {
  const u8* stream = slab.codes + (u64)row * (slab.cols * BITS / 8);
  if (BITS == 32) return ((const u32*)stream)[col];
  if (BITS == 16) return ((const u16*)stream)[col];
  const int byte = col * BITS / 8, shift = col * BITS % 8;
  const u32 next = shift + BITS > 8 ? stream[byte + 1] : 0;
  return (stream[byte] | next << 8) >> shift & Codes::mask(BITS) & 0xff;
}

KERNEL(256) pack(Slab slab, TiledMatrix matrix, int tiles) {
  await_previous_kernel();
  const int index = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_id(), lane = lane_id();
  if (index >= tiles) return;
  const int tile_row = index / matrix.chunks, chunk = index % matrix.chunks;
  const int matrix_start = tile_row / matrix.tile_rows() * matrix.rows;
  const int first_row = matrix_start + tile_row % matrix.tile_rows() * TILE_ROWS;
  const int end_row = min(slab.rows, matrix_start + matrix.rows);
  u8* tile = matrix.tile(slab.first_tile_row + tile_row, chunk);

  Codes codes = {};
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
    const int row = first_row + pair_row(lane, p), col = chunk * TILE_COLS + pair_col(lane, p);
    const auto at = [&](int c) { return row < end_row && c < slab.cols ? stored_code(slab, row, c) : 0; };
    codes.put(p, at(col), at(col + 1));
  }
  codes.store(tile, lane);

  const int group = lane % 4, col = chunk * TILE_COLS + group * GROUP;
  if (!QUANTIZED || group >= GROUPS) return;
  Scales scales = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = first_row + pair_row(lane, half);
    if (row >= end_row || col >= slab.cols) continue;
    const u64 at = (u64)row * (slab.cols / slab.group) + col / slab.group;
    scales.at[half * SCALE_FIELDS] = slab.scales[at];
    if (CODE == AFFINE) scales.at[half * SCALE_FIELDS + SCALE_FIELDS - 1] = slab.biases[at];
  }
  *scales_at(tile, lane, group) = scales;
}
