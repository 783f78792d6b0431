// Expands quantized tiles into bf16 ones. A warp takes a tile.
#include "share.cuh"

KERNEL(256) dequantize(TiledMatrix w, int first_tile_row, int tiles, Piece* expanded) {
  constexpr int WORDS = PIECE / 2, PIECES = PAIRS / WORDS;
  const int tile = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_id();
  if (tile >= tiles) return;
  Share share;
  share.load(w.tile(first_tile_row, tile), lane_id());
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    Piece piece;
#pragma unroll
    for (int word = 0; word < WORDS; word++) piece.at[word] = share.pair(i * WORDS + word);
    expanded[((u64)tile * PIECES + i) * WARP_SIZE + lane_id()] = piece;
  }
}
