// Ops with a thread for each element of the result. The grid's x is the row, and its y a run of columns.
//
// Defines: A, B and Y, the types of the inputs and the result; GATE.
#include "gate.cuh"

// Calls `element(row, col)` for this thread's place in `y`.
template <class Element> DEVICE void fill(Rows<Y> y, Element element) {
  await_previous_kernel();
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col < y.width) assign(y[blockIdx.x][col], element(blockIdx.x, col));
}

KERNEL(256) add(Rows<A> a, Rows<B> b, Rows<Y> y, float factor) {
  fill(y, [&](int row, int col) { return fmaf(factor, widen(b[row][col]), widen(a[row][col])); });
}

// A cap of zero is none.
KERNEL(256) scale(Rows<A> x, Rows<Y> y, float factor, float cap) {
  fill(y, [&](int row, int col) {
    const float scaled = widen(x[row][col]) * factor;
    return cap > 0 ? cap * tanhf(scaled / cap) : scaled;
  });
}

KERNEL(256) gate(Rows<A> gates, Rows<B> up, Rows<Y> y, float alpha, float limit) {
  fill(y, [&](int row, int col) {
    return gated<GATE>(widen(gates[row][col / (up.width / gates.width)]), widen(up[row][col]), alpha, limit);
  });
}

KERNEL(256) concat(Rows<A> a, Rows<B> b, Rows<Y> y, int heads) {
  fill(y, [&](int row, int col) {
    const int a_dim = a.width / heads, b_dim = b.width / heads;
    const int head = col / (a_dim + b_dim), i = col % (a_dim + b_dim);
    return i < a_dim ? widen(a[row][head * a_dim + i]) : widen(b[row][head * b_dim + i - a_dim]);
  });
}

KERNEL(256) select_rows(Rows<A> x, Rows<Y> y, const u32* selected) {
  fill(y, [&](int row, int col) { return widen(x[selected[row]][col]); });
}

KERNEL(256) expert_sum(Rows<A> results, Rows<B> shares, Rows<Y> y) {
  fill(y, [&](int row, int col) {
    float sum = 0;
    for (int i = 0; i < shares.width; i++) sum = fmaf(widen(shares[row][i]), widen(results[row][i * y.width + col]), sum);
    return sum;
  });
}
