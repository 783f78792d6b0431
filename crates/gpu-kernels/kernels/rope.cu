// Turns queries and keys, and appends keys and values to the cache. A block takes a row, and a warp a head.
//
// The plain `rope` op is this kernel with queries alone, and `kv_append` is this kernel with no pairs to turn.
//
// Defines: those of rope.cuh; Q, K, V, Y and CACHE, the types; OWN_VALUE_DIM; SHARED_DIM, the first
// elements of a key that are its value too.
#include "rope.cuh"

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;

DEVICE void append_int8(const KvCache& cache, u32 block, int kv_head, int position, Head& key, const V* value) {
  float peak = 0;
  for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) peak = fmaxf(peak, fabsf(rounded<Y>(widen(value[i]))));
  const float key_scale = key.fit_int8<Y>(SHARED_DIM, KEY_DIM);
  const float value_scale = SHARED_DIM ? key.fit_int8<Y>(0, SHARED_DIM) : int8_scale(peak);
  key.store(cache.key(block, kv_head, position));
  for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
    assign(cache.value(block, kv_head, position)[i], rounded<Y>(widen(value[i])) / value_scale);
  }
  if (lane_id() > 0) return;
  *cache.scale(block, kv_head, position, KEY_SCALE) = key_scale;
  *cache.scale(block, kv_head, position, VALUE_SCALE) = value_scale;
}

KERNEL(256) rope_append(const Row* rows, Rope rope, Rows<Q> q, Norm q_norm, Rows<Y> rotated_q, Rows<K> k,
                        Norm k_norm, Rows<V> v, KvCache cache) {
  __shared__ Rotation rotations[ROPE_PAIRS + 1];
  const int r = blockIdx.x;
  const Row row = rows[r];
  for (int pair = threadIdx.x; pair < ROPE_PAIRS; pair += blockDim.x) rotations[pair] = rope.rotation(row, pair);
  const u32 block = cache.heads ? block_table(rows, row, cache.pool)[row.position / BLOCK_TOKENS] : 0;
  __syncthreads();
  await_previous_kernel();

  const int q_heads = q.width / KEY_DIM;
  for (int h = warp_id(); h < q_heads + cache.heads; h += blockDim.x / WARP_SIZE) {
    const int kv_head = h - q_heads;
    Head head;
    if (kv_head < 0) head.load(q[r] + h * KEY_DIM);
    else head.load(k[r] + kv_head * KEY_DIM);
    head.normalise(kv_head < 0 ? q_norm : k_norm);
    head.rotate(rotations);
    if (kv_head < 0) {
      head.store(rotated_q[r] + h * KEY_DIM);
      continue;
    }
    if (KvCache::SCALED) {
      append_int8(cache, block, kv_head, row.position, head, v[r] + kv_head * OWN_VALUE_DIM);
      continue;
    }
    head.store(cache.key(block, kv_head, row.position));
    CACHE* value = cache.value(block, kv_head, row.position);
#pragma unroll
    for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) assign(value[i], widen(v[r][kv_head * OWN_VALUE_DIM + i]));
  }
}
