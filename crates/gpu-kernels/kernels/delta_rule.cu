// The gated delta rule. A state's columns are independent, so a warp keeps a few in registers through a whole
// span, with the key dimension across its lanes. Only the blocks of a span's first row have work.
//
// Defines: Q, K, V, A, B and Y, the types; KEY_DIM and VALUE_DIM.
#include "step.cuh"

constexpr int WARPS = 4, COLUMNS = 4;
constexpr int EACH = (KEY_DIM + WARP_SIZE - 1) / WARP_SIZE;

// Loads a head and scales it to length `length`.
template <class T> DEVICE void load_with_length(const T* head, float length, float (&to)[EACH]) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    to[i] = i * WARP_SIZE + lane_id() < KEY_DIM ? widen(head[i * WARP_SIZE + lane_id()]) : 0.0f;
    squares = fmaf(to[i], to[i], squares);
  }
  const float factor = length / sqrtf(warp_reduce_sum(squares) + 1e-6f);
#pragma unroll
  for (int i = 0; i < EACH; i++) to[i] *= factor;
}

DEVICE float dot(const float (&a)[EACH], const float (&b)[EACH]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) sum = fmaf(a[i], b[i], sum);
  return warp_reduce_sum(sum);
}

DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// The grid is rows, value heads, and runs of columns.
KERNEL(WARPS * WARP_SIZE) delta_rule(const Row* rows, Rows<Q> q, Rows<K> k, Rows<V> v, Rows<A> a, Rows<B> b,
                                const float* a_log, const float* dt_bias, float* states, Rows<Y> y) {
  await_previous_kernel();
  const Row row = rows[blockIdx.x];
  const int head = blockIdx.y, key_head = head / (gridDim.y / (k.width / KEY_DIM));
  const int first = (blockIdx.z * WARPS + warp_id()) * COLUMNS;
  if (row.position != row.span_position) return;

  float* stored = states + ((u64)row.slot * v.width + head * VALUE_DIM + first) * KEY_DIM + lane_id();
  const auto exists = [&](int c, int i) { return first + c < VALUE_DIM && i * WARP_SIZE + lane_id() < KEY_DIM; };
  float state[COLUMNS][EACH];
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
    for (int i = 0; i < EACH; i++) state[c][i] = row.position > 0 && exists(c, i) ? stored[c * KEY_DIM + i * WARP_SIZE] : 0.0f;
  }

  const float rate = expf(a_log[head]), bias = dt_bias[head];
  for (int r = blockIdx.x; r < blockIdx.x + row.span_rows; r++) {
    float query[EACH], key[EACH], values[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) values[c] = widen(v[r][head * VALUE_DIM + min(first + c, VALUE_DIM - 1)]);
    const float decay = expf(-rate * softplus(widen(a[r][head]) + bias)), beta = sigmoid(widen(b[r][head]));
    load_with_length(q[r] + key_head * KEY_DIM, 1.0f / sqrtf(KEY_DIM), query);
    load_with_length(k[r] + key_head * KEY_DIM, 1.0f, key);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const float delta = beta * (values[c] - decay * dot(key, state[c]));
#pragma unroll
      for (int i = 0; i < EACH; i++) state[c][i] = fmaf(key[i], delta, decay * state[c][i]);
      const float result = dot(query, state[c]);
      if (lane_id() == 0 && exists(c, 0)) assign(y[r][head * VALUE_DIM + first + c], result);
    }
  }

#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      if (exists(c, i)) stored[c * KEY_DIM + i * WARP_SIZE] = state[c][i];
    }
  }
}
