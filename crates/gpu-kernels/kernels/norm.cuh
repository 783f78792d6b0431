// A run of LEN elements in a block's registers, and its RMS norm.
//
// Root Mean Square Layer Normalization: https://arxiv.org/abs/1910.07467
//
// Defines: LEN; THREADS; Y, the type of activations.
#ifndef NORM_CUH
#define NORM_CUH
#include "common.cuh"

struct Run {
    // The elements that a thread holds. Those past the end are zero.
    static constexpr int EACH = ceil_div(LEN, THREADS);
    float at[EACH] = {};

    // Where this thread's element `i` lies in the run.
    DEVICE static int element(int i) {
        return i * THREADS + threadIdx.x;
    }

    DEVICE static bool is_within(int i) {
        return (i + 1) * THREADS <= LEN || element(i) < LEN;
    }

    // Threads past the end read the last element, so that no load is behind a branch and all of them overlap.
    template <class T>
    DEVICE void load(const T* from) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const float value = widen(from[is_within(i) ? element(i) : LEN - 1]);
            at[i] = is_within(i) ? value : 0.0f;
        }
    }

    DEVICE void add(float factor, const Run& other) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            at[i] = fmaf(factor, other.at[i], at[i]);
        }
    }

    // The whole block calls this.
    DEVICE float sum_of_squares() const {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            squares = fmaf(at[i], at[i], squares);
        }
        return block_reduce_sum(squares);
    }

    // The result is rounded as a kernel of its own would round it.
    DEVICE Run normalised(const Run& gains, float eps, float squares) const {
        const float factor = inverse_rms(squares, LEN, eps);
        Run result;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            result.at[i] = rounded<Y>(at[i] * factor * gains.at[i]);
        }
        return result;
    }

    // The whole block calls this.
    DEVICE Run normalised(const Run& gains, float eps) const {
        return normalised(gains, eps, sum_of_squares());
    }

    // With FORWARD, it also offers the elements to the next kernel.
    template <bool FORWARD, class T>
    DEVICE void store(T* to) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (!is_within(i)) continue;
            FORWARD ? store_and_forward(to[element(i)], at[i]) : assign(to[element(i)], at[i]);
        }
    }
};

#endif
