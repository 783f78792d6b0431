// Attention among the rows of each span, in both directions, with an online softmax.
//
// QUERY_LANES neighbouring lanes share a query, and take its elements in turn. The block copies the keys and
// values to shared memory a tile at a time, where the lanes of all its queries read the same few words.
//
// Defines: those of bidirectional.cuh; QUERY_LANES; TILE_KEYS.
#include "bidirectional.cuh"

constexpr int THREADS = BLOCK_QUERIES * QUERY_LANES;
constexpr int LANE_DIM = ceil_div(HEAD_DIM, QUERY_LANES);
constexpr int PADDED_DIM = LANE_DIM * QUERY_LANES;

typedef float Tile[TILE_KEYS][PADDED_DIM];

// Whatever lies past the last key or past the end of a head becomes zero.
template <class T>
DEVICE void copy_tile(Tile& tile, Rows<T> from, const QueryBlock& block, int start) {
    for (int index = threadIdx.x; index < TILE_KEYS * PADDED_DIM; index += THREADS) {
        const int key = index / PADDED_DIM, dim = index % PADDED_DIM;
        const bool exists = start + key <= block.last_key && dim < HEAD_DIM;
        tile[key][dim] = exists ? widen(from[start + key][block.kv_head * HEAD_DIM + dim]) : 0.0f;
    }
}

KERNEL(THREADS) bidirectional_attention(BidirectionalArgs args) {
    __shared__ Tile keys, values;
    const QueryBlock block(args);
    await_previous_kernel();
    if (block.is_empty()) return;

    // Lanes that have no query of their own repeat the last one, and still take part in the copies.
    const int own_row = block.first_query + threadIdx.x / QUERY_LANES;
    const int row = min(own_row, block.last_query);
    const auto dim_of = [](int i) { return int(i * QUERY_LANES + threadIdx.x % QUERY_LANES); };
    float query[LANE_DIM], sums[LANE_DIM] = {}, greatest = NO_SCORE, total = 0;
#pragma unroll
    for (int i = 0; i < LANE_DIM; i++) {
        query[i] = dim_of(i) < HEAD_DIM ? widen(args.q[row][block.head * HEAD_DIM + dim_of(i)]) : 0.0f;
    }

    for (int start = block.first_key; start <= block.last_key; start += TILE_KEYS) {
        __syncthreads();
        copy_tile(keys, args.k, block, start);
        copy_tile(values, args.v, block, start);
        __syncthreads();

        float scores[TILE_KEYS], new_greatest = greatest;
#pragma unroll
        for (int key = 0; key < TILE_KEYS; key++) {
            float dot = 0;
#pragma unroll
            for (int i = 0; i < LANE_DIM; i++) {
                dot = fmaf(query[i], keys[key][dim_of(i)], dot);
            }
            const float score = block.score(args, warp_reduce_sum<QUERY_LANES>(dot), row, start + key);
            scores[key] = block.sees(args, row, start + key) ? score : NO_SCORE;
            new_greatest = fmaxf(new_greatest, scores[key]);
        }

        const float correction = expf(greatest - new_greatest);
        greatest = new_greatest;
        total *= correction;
#pragma unroll
        for (int i = 0; i < LANE_DIM; i++) {
            sums[i] *= correction;
        }
#pragma unroll
        for (int key = 0; key < TILE_KEYS; key++) {
            const float share = scores[key] == NO_SCORE ? 0.0f : expf(scores[key] - greatest);
            total += share;
#pragma unroll
            for (int i = 0; i < LANE_DIM; i++) {
                sums[i] = fmaf(share, values[key][dim_of(i)], sums[i]);
            }
        }
    }

#pragma unroll
    for (int i = 0; i < LANE_DIM; i++) {
        if (own_row > block.last_query || dim_of(i) >= HEAD_DIM) continue;
        assign(args.y[row][block.head * HEAD_DIM + dim_of(i)], sums[i] / total);
    }
}
