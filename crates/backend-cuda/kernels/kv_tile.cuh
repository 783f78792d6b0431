// How the attention kernels hold queries, keys and values in shared memory, and copy them from the KV cache.
//
// Each head is a row, followed by 16 bytes of padding that put neighbouring rows in different banks. The
// scale of an int8 key or value lies in that padding.
//
//   +--------------------------------+-------+--------+
//   | KEY_DIM elements               | scale | unused |   KV_PITCH elements in all
//   +--------------------------------+-------+--------+
// A block of the cache is called a page here, to tell it from a block of threads.
//
// Defines: KEY_DIM, which is the values' size too; KV, the cache's type.
#ifndef KV_TILE_CUH
#define KV_TILE_CUH
#include "ptx.cuh"
#include "step.cuh"

typedef Cache<KV, KEY_DIM, KEY_DIM> KvCache;
constexpr bool INT8_CACHE = KvCache::SCALED;

// The elements that one `cp_async` moves.
constexpr int Q_VECTOR_LEN = CP_ASYNC_BYTES / sizeof(bf16);
constexpr int KV_VECTOR_LEN = CP_ASYNC_BYTES / sizeof(KV);
constexpr int Q_PITCH = KEY_DIM + Q_VECTOR_LEN;
constexpr int KV_PITCH = KEY_DIM + KV_VECTOR_LEN;

DEVICE float* scale_of_row(const void* tile, int row) {
    return (float*)((KV*)tile + row * KV_PITCH + KEY_DIM);
}

enum KvPart { KEYS, VALUES };

// The keys or the values of one head in one page of the cache, from some position on.
struct CachedRows {
    KV* elements;
    // Only an int8 cache has these.
    float* scales;

    DEVICE CachedRows(const KvCache& cache, KvPart part, u32 page, int head, int position)
        : elements(part == KEYS ? cache.key(page, head, position) : cache.value(page, head, position)),
          scales(cache.scale(page, head, position, part == KEYS ? KEY_SCALE : VALUE_SCALE)) {}

    // Starts copying ROWS rows to a tile, with THREADS threads. The rows outside `first..=last` become zero,
    // because the cache may hold a stale NaN there, which a probability of zero would not cancel.
    template <int ROWS, int THREADS>
    DEVICE void copy_to(KV* tile, int first, int last) const {
        // A pass copies whole rows, unless one is too long for that.
        constexpr int PASS_DIM = KEY_DIM < THREADS * KV_VECTOR_LEN ? KEY_DIM : THREADS * KV_VECTOR_LEN;
        static_assert(KEY_DIM % PASS_DIM == 0);
        constexpr int ROW_VECTORS = PASS_DIM / KV_VECTOR_LEN;
        // A thread keeps to one column, so its addresses differ only by constants and take few registers.
        constexpr int PASS_ROWS = THREADS / ROW_VECTORS;
        const int thread = threadIdx.x % THREADS;
        const int first_row = thread / ROW_VECTORS;
        KV* to = tile + first_row * KV_PITCH + thread % ROW_VECTORS * KV_VECTOR_LEN;
        const KV* from = elements + thread * KV_VECTOR_LEN;
        const bool has_column = THREADS % ROW_VECTORS == 0 || first_row < PASS_ROWS;
#pragma unroll
        for (int offset = 0; offset < ROWS; offset += PASS_ROWS) {
            const int row = first_row + offset;
            if (!has_column || (ROWS % PASS_ROWS != 0 && row >= ROWS)) break;
#pragma unroll
            for (int dim = 0; dim < KEY_DIM; dim += PASS_DIM) {
                cp_async(to + offset * KV_PITCH + dim, from + offset * KEY_DIM + dim,
                         row >= first && row <= last);
            }
        }
        if (INT8_CACHE && thread < ROWS) {
            cp_async_float(scale_of_row(tile, thread), scales + thread, thread >= first && thread <= last);
        }
    }
};
#endif
