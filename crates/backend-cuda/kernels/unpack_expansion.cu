// Dequantizes one of the two weights that expand a latent, to B fragments for expand_latents.cu.
//
// A square of 16 outputs by 16 latent dims is two B fragments, which a lane reads as one `uint4`. A head's
// squares go through the latent for its first 16 outputs, and so on, with the keys' outputs before the
// values'.
//
// Defines: those of weights.cuh; TRANSPOSED, if the weight has a row for each latent dim and not for each
// output; WARPS.
#include "bf16x2.cuh"
#include "mma.cuh"
#include "weights.cuh"

HOST_STRUCT(UnpackExpansionArgs);

// A warp takes a tile. The grid is heads, rows of tiles, and runs of chunks.
KERNEL(WARPS* WARP_SIZE) unpack_expansion(const UnpackExpansionArgs args) {
    await_previous_kernel();
    const int head = blockIdx.x, tile_row = blockIdx.y, chunk = blockIdx.z * WARPS + warp_id();
    if (chunk >= args.weight.chunks) return;
    float values[PAIRS][2];
    decode(args.weight.tile(head * args.weight.tile_rows() + tile_row, chunk), lane_id(), values);

#pragma unroll
    for (int square = 0; square < TILE_COLS / MMA_K; square++) {
        const int tile_col = chunk * (TILE_COLS / MMA_K) + square;
        if (tile_col * MMA_K >= args.cols) break;
        // The square as an A fragment.
        u32 a[A_REGISTERS];
#pragma unroll
        for (int i = 0; i < A_REGISTERS; i++) {
            const float* pair = values[square * A_REGISTERS + i];
            a[i] = to_bf16x2(pair[0], pair[1]);
            if (TRANSPOSED) a[i] = transposed(a[i]);
        }
        const int output = args.first_output / MMA_M + (TRANSPOSED ? tile_col : tile_row);
        const int step = TRANSPOSED ? tile_row : tile_col;
        const int index = (head * args.head_outputs / MMA_M + output) * (args.latent_dim / MMA_K) + step;
        args.squares[index * WARP_SIZE + lane_id()] =
            TRANSPOSED ? uint4{a[0], a[1], a[2], a[3]} : uint4{a[0], a[2], a[1], a[3]};
    }
}
