// Puts together the heads of latent attention, each of which is a latent and then a part that RoPE rotates. A
// warp takes one head. The queries' heads become the result, and the key, whose latent has a norm, is cached.
//
// Defines: those of rope.cuh; Q, K, Y and CACHE, the types, and Q_ROTARY and K_ROTARY, those of the rotated
// parts; SHARED_DIM, the latent's size; WARPS.
#include "rope.cuh"

typedef Cache<CACHE, KEY_DIM, 0> KvCache;
HOST_STRUCT(LatentAppendArgs);

constexpr int ROTARY_DIM = KEY_DIM - SHARED_DIM;

// The elements of a head whose two parts lie apart.
template <class Latent, class Rotary>
struct JoinedHead {
    const Latent* latent;
    const Rotary* rotary;

    DEVICE float operator[](int e) const {
        return e < SHARED_DIM ? widen(latent[e]) : widen(rotary[e - SHARED_DIM]);
    }
};

DEVICE bool is_latent(int i) {
    return Head::element(i) < SHARED_DIM;
}

DEVICE void normalise_latent(Head& head, const float (&gains)[Head::EACH], float eps) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < Head::EACH; i++) {
        if (is_latent(i)) squares = fmaf(head.own[i], head.own[i], squares);
    }
    const float factor = inverse_rms(warp_reduce_sum(squares), SHARED_DIM, eps);
#pragma unroll
    for (int i = 0; i < Head::EACH; i++) {
        if (is_latent(i)) head.own[i] = head.own[i] * factor * gains[i];
    }
}

DEVICE void append_key(const LatentAppendArgs& args, const Row& row, const Rotation* rotations) {
    const KvCache& cache = args.cache;
    const u32 block = block_table(args.rows, row, cache.pool)[row.position / BLOCK_TOKENS];
    float gains[Head::EACH];
#pragma unroll
    for (int i = 0; i < Head::EACH; i++) {
        gains[i] = args.k_norm.gain[min(Head::element(i), SHARED_DIM - 1)];
    }
    await_previous_kernel();

    Head key;
    key.load(JoinedHead<K, K_ROTARY>{args.k[blockIdx.x], args.k_rotary[blockIdx.x]});
    normalise_latent(key, gains, args.k_norm.eps);
    key.rotate(rotations);
    if (KvCache::SCALED) {
        const float key_scale = key.fit_int8<Y>(SHARED_DIM, KEY_DIM);
        const float value_scale = key.fit_int8<Y>(0, SHARED_DIM);
        if (lane_id() == 0) {
            *cache.scale(block, 0, row.position, KEY_SCALE) = key_scale;
            *cache.scale(block, 0, row.position, VALUE_SCALE) = value_scale;
        }
    }
    key.store(cache.key(block, 0, row.position));
}

// The grid is rows, and runs of heads. The key comes after the queries.
KERNEL(WARPS* WARP_SIZE) latent_append(LatentAppendArgs args) {
    __shared__ Rotation rotations[ROPE_PAIRS];
    const int r = blockIdx.x;
    const Row row = args.rows[r];
    for (int pair = threadIdx.x; pair < ROPE_PAIRS; pair += blockDim.x) {
        rotations[pair] = args.rope.rotation(row, pair);
    }
    __syncthreads();

    const int head = blockIdx.y * WARPS + warp_id(), heads = args.q.width / SHARED_DIM;
    if (head == heads) return append_key(args, row, rotations);
    await_previous_kernel();
    if (head > heads) return;
    Head query;
    query.load(JoinedHead<Q, Q_ROTARY>{args.q[r] + head * SHARED_DIM, args.q_rotary[r] + head * ROTARY_DIM});
    query.rotate(rotations);
    query.store(args.queries[r] + head * KEY_DIM);
}
