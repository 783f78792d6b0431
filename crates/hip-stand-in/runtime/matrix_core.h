// The 16 x 16 x 16 bf16 matrix instructions: WMMA on gfx11 and gfx12, and MFMA on gfx9.
//
// Each lane hands in its fragments of A and B. Once all have, each takes its fragment of A times B
// transposed. The ROCm backend's mma.cuh has a diagram of each layout.
#pragma once
#include <cstdint>
#include <cstring>

#include "module.h"

namespace stand_in {

constexpr int MAX_WAVE_SIZE = 64;

class MatrixCore {
public:
    // `round` tells one execution of the instruction from the next.
    template <Layout LAYOUT>
    void give_fragments(uint64_t round, int lane, const void* a, const void* b) {
        fragments[lane].round = round;
        memcpy(fragments[lane].a, a, operand_elements(LAYOUT) * sizeof(uint16_t));
        memcpy(fragments[lane].b, b, operand_elements(LAYOUT) * sizeof(uint16_t));
    }

    // Multiplies the round's fragments, unless another lane has had that done. Gives what is wrong, or null.
    template <Layout LAYOUT>
    const char* multiply_once(uint64_t round, int wave_size) {
        if (result_round == round) return nullptr;
        result_round = round;
        for (int lane = 0; lane < wave_size; lane++) {
            if (fragments[lane].round != round) return "a lane is missing from a matrix instruction";
            if (LAYOUT == GFX11 && memcmp(&fragments[lane], &fragments[lane % DIM], sizeof(Fragments)) != 0) {
                return "a wave's halves have different operands";
            }
        }
        multiply(operand_elements(LAYOUT), wave_size);
        return nullptr;
    }

    template <Layout LAYOUT>
    void accumulate(int lane, float* accumulator) const {
        constexpr int ELEMENTS = accumulator_elements(LAYOUT);
        const int lane_group = lane / DIM;
        for (int i = 0; i < ELEMENTS; i++) {
            const int row = LAYOUT == GFX11 ? 2 * i + lane_group : i + ELEMENTS * lane_group;
            accumulator[i] += result[row][lane % DIM];
        }
    }

private:
    static constexpr int DIM = 16;

    // Neighbouring elements of row `lane % 16`, of A and of B.
    struct Fragments {
        uint64_t round;
        uint16_t a[DIM];
        uint16_t b[DIM];
    };

    Fragments fragments[MAX_WAVE_SIZE] = {};
    uint64_t result_round = 0;
    float result[DIM][DIM];

    static float widen(uint16_t bf16) {
        return __builtin_bit_cast(float, uint32_t(bf16) << 16);
    }

    void multiply(int elements, int wave_size) {
        float a[DIM][DIM];
        float b_transposed[DIM][DIM];
        for (int lane = 0; lane < wave_size; lane++) {
            const int first_k = lane / DIM * elements % DIM;
            for (int i = 0; i < elements; i++) {
                a[lane % DIM][first_k + i] = widen(fragments[lane].a[i]);
                b_transposed[first_k + i][lane % DIM] = widen(fragments[lane].b[i]);
            }
        }
        for (int row = 0; row < DIM; row++) {
            float sums[DIM] = {};
            for (int k = 0; k < DIM; k++) {
                for (int col = 0; col < DIM; col++)
                    sums[col] += a[row][k] * b_transposed[k][col];
            }
            memcpy(result[row], sums, sizeof sums);
        }
    }
};

} // namespace stand_in
