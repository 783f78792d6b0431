// Multiplies weight tiles by more than 8 input rows, with `mma`.
//
// Applying scales to the sums, as gemv_tile.cuh does, costs more with every 8 rows. So here the weights are
// dequantized, once for all the rows.
//
// Defines: those of weights.cuh.
#ifndef SKINNY_TILE_CUH
#define SKINNY_TILE_CUH
#include "gemm_weights.cuh"

// Multiplies a column of ROWS tiles by FRAGMENTS groups of 8 inputs. `tile_at(row)` is a tile in shared
// memory, and `input_at(fragment)` is this lane's `ldmatrix` row.
template <int FRAGMENTS, int ROWS, class TileAt, class InputAt>
DEVICE void multiply_dequantized(TileAt tile_at, InputAt input_at,
                                 float (&sums)[FRAGMENTS][ROWS][C_REGISTERS]) {
    // One `ldmatrix` loads the B fragments of 8 inputs for two steps along K.
    constexpr int LOAD_K_STEPS = LDMATRIX_COUNT / B_REGISTERS;
    u32 weights[ROWS][PAIRS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        dequantize(tile_at(row), weights[row]);
    }

    u32 inputs[FRAGMENTS][LDMATRIX_COUNT];
#pragma unroll
    for (int step = 0; step < TILE_K_STEPS; step++) {
#pragma unroll
        for (int n = 0; n < FRAGMENTS; n++) {
            if (step % LOAD_K_STEPS == 0) ldmatrix(inputs[n], input_at(n) + step * MMA_K * sizeof(bf16));
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                mma(sums[n][row], weights[row] + step * A_REGISTERS,
                    inputs[n] + step % LOAD_K_STEPS * B_REGISTERS);
            }
        }
    }
}
#endif
