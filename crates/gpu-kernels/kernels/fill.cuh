// The frame of a kernel that computes each element of its result apart. The grid is rows, and runs of
// columns.
//
// Defines: Y, the type of the result; THREADS; EACH, the elements that a thread takes.
#ifndef FILL_CUH
#define FILL_CUH
#include "step.cuh"

// Sets this thread's elements of `y` to `element(row, col)`. All the loads come before any store, so that
// they overlap.
template <class Element>
DEVICE void fill(Rows<Y> y, Element element) {
    await_previous_kernel();
    const auto col_of = [](int i) { return int((blockIdx.y * EACH + i) * THREADS + threadIdx.x); };
    float values[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        values[i] = element(blockIdx.x, min(col_of(i), y.width - 1));
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (col_of(i) < y.width) store_and_forward(y[blockIdx.x][col_of(i)], values[i]);
    }
}
#endif
