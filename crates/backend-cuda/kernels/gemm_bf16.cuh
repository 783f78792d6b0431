// The main loop of gemm_hopper.cu for bf16 inputs.
//
// The weights are the A operand, which the tensor cores can take from registers. So they are dequantized on
// their way there and are never stored as bf16, as in CUTLASS's mixed-input GEMM
// (https://github.com/NVIDIA/cutlass/tree/main/examples/55_hopper_mixed_dtype_gemm).
//
// Defines: those of wgmma.cuh and ring.cuh.
#ifndef GEMM_BF16_CUH
#define GEMM_BF16_CUH
#include "ring.cuh"
#include "wgmma.cuh"

// Starts multiplying one stage, and waits for the previous stage. So `weights` must stay as they are until
// the next call returns.
DEVICE void multiply_stage(float (&sums)[ACCUMULATORS], const u32 (&weights)[PAIRS], const u8* inputs) {
    const MatrixDescriptor descriptor = MatrixDescriptor::of(inputs);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < K_TILE_STEPS; step++) {
        wgmma(sums, weights + step * A_REGISTERS, descriptor.at(0, step));
    }
    wgmma_commit();
    wgmma_wait_for_previous();
}

DEVICE void main_loop(Ring& ring, Stages stages, const BlockTile& tile, float (&sums)[ACCUMULATORS]) {
    RingCursor cursor;
    int previous_stage = -1;
    const auto consume_stage = [&](int twin, u32(&weights)[PAIRS]) {
        ring.wait_full(cursor);
        dequantize(Tile::in_window(stages.weights(cursor.stage, warp_id()), twin), weights);
        multiply_stage(sums, weights, stages.inputs(cursor.stage));
        if (previous_stage >= 0) ring.release(previous_stage);
        previous_stage = cursor.stage;
        cursor.advance(STAGES);
    };

    // With two sets of fragments, one stage is dequantized while the previous one is multiplied.
    u32 even_weights[PAIRS], odd_weights[PAIRS];
    for (int i = 0; i + 1 < tile.k_tile_count; i += 2) {
        consume_stage(0, even_weights);
        consume_stage(1, odd_weights);
    }
    if (tile.k_tile_count % 2) consume_stage(0, even_weights);
    wgmma_wait(sums);
}
#endif
