// Applies RoPE to queries and keys, and appends keys and values to the cache. A block takes a row, and each
// of its warps takes one head at a time.
//
// The plain `rope` op is this kernel with queries alone, and `kv_append` is this kernel with no pairs to
// rotate.
//
// Defines: those of rope.cuh; Q, K, V, Y and CACHE, the types; OWN_VALUE_DIM; SHARED_DIM, the first elements
// of a key that are its value too; MAX_THREADS.
#include "rope.cuh"

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;
HOST_STRUCT(RopeAppendArgs);

DEVICE void append_float(const KvCache& cache, u32 block, int kv_head, int position, const Head& key,
                         const V* value) {
    key.store(cache.key(block, kv_head, position));
    CACHE* cached = cache.value(block, kv_head, position);
#pragma unroll
    for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
        assign(cached[i], widen(value[i]));
    }
}

DEVICE void append_int8(const KvCache& cache, u32 block, int kv_head, int position, Head& key,
                        const V* value) {
    float peak = 0;
    for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
        peak = fmaxf(peak, fabsf(rounded<Y>(widen(value[i]))));
    }
    const float key_scale = key.fit_int8<Y>(SHARED_DIM, KEY_DIM);
    const float value_scale = SHARED_DIM ? key.fit_int8<Y>(0, SHARED_DIM) : int8_scale(peak);

    key.store(cache.key(block, kv_head, position));
    for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
        assign(cache.value(block, kv_head, position)[i], rounded<Y>(widen(value[i])) / value_scale);
    }
    if (lane_id() == 0) {
        *cache.scale(block, kv_head, position, KEY_SCALE) = key_scale;
        *cache.scale(block, kv_head, position, VALUE_SCALE) = value_scale;
    }
}

KERNEL(MAX_THREADS) rope_append(RopeAppendArgs args) {
    // There is one to spare, because an array can't be empty.
    __shared__ Rotation rotations[ROPE_PAIRS + 1];
    const KvCache& cache = args.cache;

    // This much depends only on the step table, so it overlaps the kernel before.
    const int r = blockIdx.x;
    const Row row = args.rows[r];
    for (int pair = threadIdx.x; pair < ROPE_PAIRS; pair += blockDim.x) {
        rotations[pair] = args.rope.rotation(row, pair);
    }
    const u32 block = cache.heads ? block_table(args.rows, row, cache.pool)[row.position / BLOCK_TOKENS] : 0;
    __syncthreads();
    await_previous_kernel();

    // The query heads come first, and then the KV heads.
    const int q_heads = args.q.width / KEY_DIM;
    for (int h = warp_id(); h < q_heads + cache.heads; h += blockDim.x / WARP_SIZE) {
        const int kv_head = h - q_heads;
        const bool is_query = kv_head < 0;
        Head head;
        if (is_query) {
            head.load(args.q[r] + h * KEY_DIM);
        } else {
            head.load(args.k[r] + kv_head * KEY_DIM);
        }
        head.normalise(is_query ? args.q_norm : args.k_norm);
        head.rotate(rotations);
        if (is_query) {
            head.store(args.rotated_q[r] + h * KEY_DIM);
            continue;
        }
        const V* value = args.v[r] + kv_head * OWN_VALUE_DIM;
        if (KvCache::SCALED) {
            append_int8(cache, block, kv_head, row.position, head, value);
        } else {
            append_float(cache, block, kv_head, row.position, head, value);
        }
    }
}
