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

// One head of the values, after its norm if it has one. A whole warp makes it.
struct ValueHead {
    const V* elements;
    const float* gain;
    float factor = 1;

    DEVICE ValueHead(const V* elements, Norm norm) : elements(elements), gain(norm.gain) {
        if (!VALUE_NORM) return;
        float squares = 0;
        for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
            squares = fmaf(widen(elements[i]), widen(elements[i]), squares);
        }
        factor = inverse_rms(warp_reduce_sum(squares), OWN_VALUE_DIM, norm.eps);
    }

    DEVICE float operator[](int i) const {
        return VALUE_NORM ? widen(elements[i]) * factor * gain[i] : widen(elements[i]);
    }
};

DEVICE void append_float(const KvCache& cache, u32 block, int kv_head, int position, const Head& key,
                         const ValueHead& value) {
    key.store(cache.key(block, kv_head, position));
    CACHE* cached = cache.value(block, kv_head, position);
#pragma unroll
    for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
        assign(cached[i], value[i]);
    }
}

DEVICE void append_int8(const KvCache& cache, u32 block, int kv_head, int position, Head& key,
                        const ValueHead& value) {
    float peak = 0;
    for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
        peak = fmaxf(peak, fabsf(rounded<Y>(value[i])));
    }
    const float key_scale = key.fit_int8<Y>(SHARED_DIM, KEY_DIM);
    const float value_scale = SHARED_DIM ? key.fit_int8<Y>(0, SHARED_DIM) : int8_scale(peak);

    key.store(cache.key(block, kv_head, position));
    for (int i = lane_id(); i < OWN_VALUE_DIM; i += WARP_SIZE) {
        assign(cache.value(block, kv_head, position)[i], rounded<Y>(value[i]) / value_scale);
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
        if (SCALE_QUERIES && is_query) head.scale(args.q_scale.at(row.position));
        head.rotate(rotations);
        if (is_query) {
            head.store(args.rotated_q[r] + h * KEY_DIM);
            continue;
        }
        const ValueHead value(args.v[r] + kv_head * OWN_VALUE_DIM, args.v_norm);
        if (KvCache::SCALED) {
            append_int8(cache, block, kv_head, row.position, head, value);
        } else {
            append_float(cache, block, kv_head, row.position, head, value);
        }
    }
}
