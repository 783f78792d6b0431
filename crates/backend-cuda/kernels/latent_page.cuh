// A page of a latent cache in shared memory, as bf16. Each key is a latent and then a rotary part.
//
// Defines: KEY_DIM; VALUE_DIM, which is the latent's size; CACHE, the cache's type; WARPS.
#ifndef LATENT_PAGE_CUH
#define LATENT_PAGE_CUH
#include "bf16x2.cuh"
#include "ptx.cuh"
#include "step.cuh"

typedef Cache<CACHE, KEY_DIM, 0> KvCache;

constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int VECTOR_LEN = CP_ASYNC_BYTES / sizeof(bf16);
// Padding puts neighbouring keys in different banks.
typedef bf16 KeyPage[BLOCK_TOKENS][KEY_DIM + VECTOR_LEN];

// Starts copying a page of the cache. The keys after `last` become zero, because the cache may hold a stale
// NaN there, which a probability of zero would not cancel.
DEVICE void start_page_copy(KeyPage& to, const KvCache& cache, u32 page, int last) {
    constexpr int ROW_VECTORS = KEY_DIM / VECTOR_LEN;
#pragma unroll 3
    for (int vector = threadIdx.x; vector < BLOCK_TOKENS * ROW_VECTORS; vector += THREADS) {
        const int key = vector / ROW_VECTORS, dim = vector % ROW_VECTORS * VECTOR_LEN;
        const CACHE* from = cache.page(page, 0) + vector * VECTOR_LEN;
        if (!KvCache::SCALED) {
            cp_async(&to[key][dim], from, key <= last);
            continue;
        }
        const auto codes = *(const Pack<CACHE, VECTOR_LEN>*)from;
        const float scale =
            key <= last ? *cache.scale(page, 0, key, dim < VALUE_DIM ? VALUE_SCALE : KEY_SCALE) : 0.0f;
        Pack<u32, VECTOR_LEN / 2> pairs;
#pragma unroll
        for (int i = 0; i < VECTOR_LEN / 2; i++) {
            pairs.at[i] = to_bf16x2(widen(codes.at[2 * i]) * scale, widen(codes.at[2 * i + 1]) * scale);
        }
        *(Pack<u32, VECTOR_LEN / 2>*)&to[key][dim] = pairs;
    }
    cp_async_commit();
}

#endif
