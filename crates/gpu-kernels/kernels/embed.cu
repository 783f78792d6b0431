// Looks up each token's row of the embedding table, and dequantizes it.
//
// Four lanes hold one row of a tile, so four threads read each tile that the row crosses, in those lanes'
// places.
//
// Defines: those of weights.cuh; MAX_THREADS.
#include "step.cuh"
#include "weights.cuh"

HOST_STRUCT(EmbedArgs);

// The grid is rows, and the ids in each.
KERNEL(MAX_THREADS) embed(EmbedArgs args) {
    constexpr int ROW_LANES = TileSquare::ROW_LANES;
    await_previous_kernel();
    const TiledMatrix& table = args.table;
    const int row = blockIdx.x;
    u32 token = args.ids.data ? args.ids[row][blockIdx.y] : token_of(args.rows[row], args.chosen);
    if (token >= table.rows) token = 0;
    const int width = args.y.width / gridDim.y;
    float* result = args.y[row] + blockIdx.y * width;

    const int lane = token % TileSquare::SIDE * ROW_LANES + threadIdx.x % ROW_LANES;
    const int half = token / TileSquare::SIDE % 2;
    for (int chunk = threadIdx.x / ROW_LANES; chunk < table.chunks; chunk += blockDim.x / ROW_LANES) {
        float values[PAIRS][2];
        decode(table.tile(token / TILE_ROWS, chunk), lane, values);
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
#pragma unroll
            for (int second = 0; second < 2; second++) {
                const int col = chunk * TILE_COLS + pair_col(lane, p) + second;
                if (pair_half(p) == half && col < width) {
                    result[col] = values[p][second] * args.scale;
                }
            }
        }
    }
}
