// One block of the KV cache, copied to LDS as bf16 for flash_attention.hip.
//
// The values are stored transposed, so that a row of either array is a row of a matrix operand.
//
//                    KEY_DIM         8                            32 tokens      8
//              +-----------------+-----+                       +-------------+-----+
//     keys     | a row for each  | pad |     values_transposed | a row for   | pad |
//              | of 32 tokens    |     |                       | each of the |     |
//              +-----------------+-----+                       | VALUE_SLICE |     |
//                                                              | dimensions  |     |
//                                                              +-------------+-----+
//
// Defines:
//     CACHE          the type of the cache's elements
//     KEY_DIM        the elements in a key
//     OWN_VALUE_DIM  the elements in a value, or zero if the values are part of the keys
//     SHARED_DIM     the elements at the start of a key that also serve as its value
//     VALUE_SLICE    the elements of a value that one block takes; the grid's z says which
//     WAVES          the waves in a block
#pragma once
#include "bf16x8.cuh"
#include "step.cuh"

constexpr int THREADS = WAVES * WAVE_SIZE;

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;

// Eight neighbouring elements of the cache. Loading is apart from converting, so that loads can overlap.
template <class T>
struct CachedVector {
    Bf16x8 elements;

    DEVICE static CachedVector load(const T* from, const float*) {
        return {*(const Bf16x8*)from};
    }

    DEVICE Bf16x8 to_bf16() const {
        return elements;
    }
};

template <>
struct CachedVector<i8> {
    static constexpr int CODE_WIDTH = 8;
    static constexpr int CODES_PER_WORD = 4;
    typedef Pack<u32, VECTOR_ELEMENTS / CODES_PER_WORD> Words;

    Words codes;
    float scale;

    DEVICE static CachedVector load(const i8* from, const float* scale) {
        return {*(const Words*)from, *scale};
    }

    DEVICE float element(int i) const {
        return i8(codes.at[i / CODES_PER_WORD] >> (i % CODES_PER_WORD * CODE_WIDTH)) * scale;
    }

    DEVICE Bf16x8 to_bf16() const {
        Bf16x8 vector;
#pragma unroll
        for (int i = 0; i < VECTOR_WORDS; i++)
            vector.at[i] = pack_bf16x2(element(2 * i), element(2 * i + 1));
        return vector;
    }
};

// Has the whole block call `store(i, load(i).to_bf16())` for each i below COUNT, with several loads in
// flight.
template <int COUNT, class Load, class Store>
DEVICE void copy_vectors(Load load, Store store) {
    constexpr int IN_FLIGHT = COUNT > 2 * THREADS ? 4 : 2;
#pragma unroll 1
    for (int first = threadIdx.x; first < COUNT; first += IN_FLIGHT * THREADS) {
        // Past the end, a thread repeats its first vector.
        const auto index = [&](int i) { return first + i * THREADS < COUNT ? first + i * THREADS : first; };
        CachedVector<CACHE> vectors[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            vectors[i] = load(index(i));
        sched_barrier();
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            store(index(i), vectors[i].to_bf16());
    }
}

struct alignas(16) KvTile {
    bf16 keys[BLOCK_TOKENS][KEY_DIM + LDS_PADDING];
    bf16 values_transposed[VALUE_SLICE][BLOCK_TOKENS + LDS_PADDING];

    DEVICE void load_keys(const KvCache& cache, u32 block, int head) {
        const CACHE* first_key = cache.key(block, head, 0);
        const auto load = [&](int index) {
            const int offset = index * VECTOR_ELEMENTS;
            const ScaleOf which = offset % KEY_DIM < SHARED_DIM ? VALUE_SCALE : KEY_SCALE;
            return CachedVector<CACHE>::load(first_key + offset,
                                             cache.scale(block, head, offset / KEY_DIM, which));
        };
        const auto store = [&](int index, Bf16x8 vector) {
            const int offset = index * VECTOR_ELEMENTS;
            *(Bf16x8*)&keys[offset / KEY_DIM][offset % KEY_DIM] = vector;
        };
        copy_vectors<BLOCK_TOKENS * KEY_DIM / VECTOR_ELEMENTS>(load, store);
    }

    // Tokens outside `first_token..=last_token` get zeros. The cache may hold anything there, and a
    // probability of zero would not hide a NaN.
    DEVICE void load_values(const KvCache& cache, u32 block, int head, int first_token, int last_token) {
        // A thread's indices are whole blocks of tokens apart, so all its vectors belong to one token.
        static_assert(THREADS % BLOCK_TOKENS == 0);
        const int token = threadIdx.x % BLOCK_TOKENS;
        const CACHE* value = cache.value(block, head, token) + blockIdx.z * VALUE_SLICE;
        const float* scale = cache.scale(block, head, token, VALUE_SCALE);
        const u32 kept_bits = token >= first_token && token <= last_token ? ~0u : 0;

        const auto first_dim = [](int index) { return index / BLOCK_TOKENS * VECTOR_ELEMENTS; };
        const auto load = [&](int index) {
            return CachedVector<CACHE>::load(value + first_dim(index), scale);
        };
        const auto store = [&](int index, Bf16x8 vector) {
#pragma unroll
            for (int i = 0; i < VECTOR_ELEMENTS; i++) {
                const u32 word = vector.at[i / 2] & kept_bits;
                values_transposed[first_dim(index) + i][token].bits = word >> (i % 2 * BF16_WIDTH);
            }
        };
        copy_vectors<BLOCK_TOKENS * VALUE_SLICE / VECTOR_ELEMENTS>(load, store);
    }
};
