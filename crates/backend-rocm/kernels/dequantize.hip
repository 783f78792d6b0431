// Expands quantized tiles into bf16 ones, in the same layout. A warp takes one tile.
//
// Defines: those of weights.cuh, and THREADS.
#include "weight_fragment.cuh"

HOST_STRUCT(DequantizeArgs);

constexpr int VECTORS_PER_LANE = PAIRS / VECTOR_WORDS;

KERNEL(THREADS) dequantize(DequantizeArgs args) {
    const int tile = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_id();
    if (tile >= args.tiles) return;

    // Rows of tiles lie end to end, so `tile` may run past the end of the first.
    WeightFragment fragment;
    fragment.load(args.w.tile(args.first_tile_row, tile), lane_id());
#pragma unroll
    for (int i = 0; i < VECTORS_PER_LANE; i++) {
        Bf16x8 vector;
#pragma unroll
        for (int word = 0; word < VECTOR_WORDS; word++)
            vector.at[word] = fragment.bf16x2(i * VECTOR_WORDS + word);
        args.expanded[((u64)tile * VECTORS_PER_LANE + i) * WARP_SIZE + lane_id()] = vector;
    }
}
