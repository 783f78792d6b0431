// A run of LEN elements in the registers of a block or of one warp, and its RMS norm.
//
// Root Mean Square Layer Normalization: https://arxiv.org/abs/1910.07467
//
// Defines: LEN; THREADS; RUN_THREADS, which is THREADS or WARP_SIZE; Y, the type of activations; ALIGNED, if
// every row starts at a multiple of 16 bytes.
#ifndef NORM_CUH
#define NORM_CUH
#include "common.cuh"

struct Run {
    // A thread holds pieces of this many neighbouring elements. The order of a sum follows from it, so it
    // depends on the length alone.
    static constexpr int PIECE = LEN % 4 == 0 ? 4 : 1;
    // The elements that move in one access.
    static constexpr int ACCESS = ALIGNED ? PIECE : 1;
    // The elements that a thread holds. Those past the end are zero.
    static constexpr int EACH = ceil_div(LEN, THREADS* PIECE) * PIECE;
    float at[EACH] = {};

    // Where this thread's element `i` lies in the run.
    DEVICE static int element(int i) {
        return (i / PIECE * RUN_THREADS + threadIdx.x % RUN_THREADS) * PIECE + i % PIECE;
    }

    DEVICE static bool is_within(int i) {
        return (i / PIECE + 1) * RUN_THREADS * PIECE <= LEN || element(i) < LEN;
    }

    // Threads past the end read the first elements, so that no load is behind a branch and all of them
    // overlap.
    template <class T>
    DEVICE void load(const T* from) {
#pragma unroll
        for (int first = 0; first < EACH; first += ACCESS) {
            const auto values = *(const Pack<T, ACCESS>*)(from + (is_within(first) ? element(first) : 0));
#pragma unroll
            for (int i = 0; i < ACCESS; i++) {
                at[first + i] = is_within(first) ? widen(values.at[i]) : 0.0f;
            }
        }
    }

    DEVICE void add(float factor, const Run& other) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            at[i] = fmaf(factor, other.at[i], at[i]);
        }
    }

    // All the run's threads call this.
    DEVICE float sum_of_squares() const {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            squares = fmaf(at[i], at[i], squares);
        }
        return RUN_THREADS == THREADS ? block_reduce_sum(squares) : warp_reduce_sum(squares);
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

    // All the run's threads call this.
    DEVICE Run normalised(const Run& gains, float eps) const {
        return normalised(gains, eps, sum_of_squares());
    }

    // With FORWARD, it also offers the elements to the next kernel.
    template <bool FORWARD, class T>
    DEVICE void store(T* to) const {
#pragma unroll
        for (int first = 0; first < EACH; first += ACCESS) {
            if (!is_within(first)) continue;
            Pack<T, ACCESS> values;
#pragma unroll
            for (int i = 0; i < ACCESS; i++) {
                assign(values.at[i], at[first + i]);
            }
            auto& stored = *(Pack<T, ACCESS>*)(to + element(first));
            if constexpr (FORWARD) forward_result(stored, values);
            stored = values;
        }
    }
};

#endif
