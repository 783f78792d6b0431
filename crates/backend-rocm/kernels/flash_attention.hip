// Attention on the matrix cores, for the rows of long spans. It is FlashAttention-2 (Dao, 2023,
// https://arxiv.org/abs/2307.08691), over one block of the paged cache at a time.
//
// A block takes up to 64 queries of one head, and each of its waves 16 of them. Both matmuls are done
// transposed, so that in every accumulator a query is a column, and mma.cuh gives a lane only one column:
//
//                    16 queries                               16 queries
//                  +------------+                           +------------+
//     16 keys      |  scores[0] |           16 dimensions   |  output[0] |
//                  +------------+           of the values   +------------+
//     16 keys      |  scores[1] |                           |  output[1] |
//                  +------------+                           +-- - - - - -+
//                  = K Q^T                                  += V^T softmax(scores)
//
// So a lane has one query throughout, its softmax needs next to no shuffles, and the scores are already in
// place to be the second matmul's operand.
//
// Defines: those of kv_tile.cuh; Y, the type of the result; VALUE_DIM; LOOKS_AHEAD; and BLOCKS_PER_RUN, the
// blocks that share one of the step's runs of queries.
#include "kv_tile.cuh"
#include "mma.cuh"

constexpr int BLOCK_QUERIES = WAVES * MMA_DIM;
// The matrix fragments that make up a block's tokens, a key, and a slice of a value.
constexpr int TOKEN_FRAGMENTS = BLOCK_TOKENS / MMA_DIM;
constexpr int KEY_FRAGMENTS = KEY_DIM / MMA_DIM;
constexpr int VALUE_FRAGMENTS = VALUE_SLICE / MMA_DIM;

// It is further below NO_SCORE than exp can tell, so a query that sees no key of a block adds nothing.
constexpr float MASKED_SCORE = 2 * NO_SCORE;

HOST_STRUCT(FlashAttentionArgs);

// This lane's query. A wide one would not fit in registers, so it is read again for each block of keys.
struct Query {
    static constexpr bool IN_REGISTERS = KEY_DIM <= 128;

    const bf16* elements;
    Operand fragments[IN_REGISTERS ? KEY_FRAGMENTS : 1];

    DEVICE explicit Query(const bf16* from) : elements(from) {
        if (!IN_REGISTERS) return;
#pragma unroll
        for (int k = 0; k < KEY_FRAGMENTS; k++)
            fragments[k] = load_operand(elements + k * MMA_DIM);
    }

    DEVICE Operand fragment(int k) const {
        return IN_REGISTERS ? fragments[k] : load_operand(elements + k * MMA_DIM);
    }
};

// Combines a value over the lanes that share a query.
template <class Combine>
DEVICE float reduce_over_query(float x, Combine combine) {
#pragma unroll
    for (int distance = MMA_DIM; distance < WAVE_SIZE; distance *= 2)
        x = combine(x, shuffle_xor(x, distance));
    return x;
}

// Adds the dot products of the tile's keys with the wave's queries.
DEVICE void multiply_keys(const KvTile& tile, const Query& query, Accumulator (&dots)[TOKEN_FRAGMENTS]) {
#pragma unroll Query::IN_REGISTERS ? KEY_FRAGMENTS : 2
    for (int k = 0; k < KEY_FRAGMENTS; k++) {
        const Operand queries = query.fragment(k);
#pragma unroll
        for (int t = 0; t < TOKEN_FRAGMENTS; t++) {
            const Operand keys = load_operand(&tile.keys[t * MMA_DIM + mma_lane()][k * MMA_DIM]);
            dots[t] = mma(keys, queries, dots[t]);
        }
    }
}

// Turns dot products into scores, and masks those of keys outside `first_seen..=last_seen`.
DEVICE void score_and_mask(Accumulator (&scores)[TOKEN_FRAGMENTS], const Scoring& scoring, int tile_start,
                           int first_seen, int last_seen) {
#pragma unroll
    for (int t = 0; t < TOKEN_FRAGMENTS; t++) {
#pragma unroll
        for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
            const int key = tile_start + t * MMA_DIM + accumulator_row(i);
            scores[t][i] = key >= first_seen && key <= last_seen ? scoring(scores[t][i]) : MASKED_SCORE;
        }
    }
}

// A softmax-weighted sum of values, kept relative to the greatest score so far (Milakov and Gimelshein, 2018,
// https://arxiv.org/abs/1805.02867).
struct OnlineSoftmax {
    Accumulator output[VALUE_FRAGMENTS] = {};
    float max_score = NO_SCORE;
    // This lane's part of the denominator.
    float sum = 0;

    DEVICE void add(const KvTile& tile, Accumulator (&scores)[TOKEN_FRAGMENTS]) {
        const float rescale = raise_max(scores);
        sum *= rescale;
        Operand probabilities[TOKEN_FRAGMENTS];
#pragma unroll
        for (int t = 0; t < TOKEN_FRAGMENTS; t++) {
#pragma unroll
            for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
                scores[t][i] = expf(scores[t][i] - max_score);
                sum += scores[t][i];
            }
            probabilities[t] = transpose_to_operand(scores[t]);
        }
#pragma unroll
        for (int d = 0; d < VALUE_FRAGMENTS; d++) {
            output[d] *= rescale;
#pragma unroll
            for (int t = 0; t < TOKEN_FRAGMENTS; t++) {
                const Operand values =
                    load_operand(&tile.values_transposed[d * MMA_DIM + mma_lane()][t * MMA_DIM]);
                output[d] = mma(values, probabilities[t], output[d]);
            }
        }
    }

    // What the output must be multiplied by. A sink is a score that has no value. A whole wave calls this.
    DEVICE float normalizer(const Scoring& scoring, int head) const {
        const float whole_sum = reduce_over_query(sum, [](float a, float b) { return a + b; });
        return 1.0f / (whole_sum + expf(scoring.sink(head) - max_score));
    }

private:
    // Takes in the greatest of some new scores, and gives the factor that the sums so far shrink by.
    DEVICE float raise_max(const Accumulator (&scores)[TOKEN_FRAGMENTS]) {
        float new_max = max_score;
#pragma unroll
        for (int t = 0; t < TOKEN_FRAGMENTS; t++) {
#pragma unroll
            for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++)
                new_max = fmaxf(new_max, scores[t][i]);
        }
        new_max = reduce_over_query(new_max, [](float a, float b) { return fmaxf(a, b); });
        const float rescale = expf(max_score - new_max);
        max_score = new_max;
        return rescale;
    }
};

KERNEL(THREADS) flash_attention(FlashAttentionArgs args) {
    __shared__ KvTile tile;
    const KvCache& cache = args.cache;
    const int head = blockIdx.y;
    const int gqa_group = gridDim.y / cache.heads;
    const int kv_head = head / gqa_group;

    // The block's queries, and the positions that any of them sees.
    const QueryRun run = args.runs[blockIdx.x / BLOCKS_PER_RUN];
    const int offset_in_run = blockIdx.x % BLOCKS_PER_RUN * BLOCK_QUERIES;
    const int count = min(BLOCK_QUERIES, run.count - offset_in_run);
    if (count <= 0) return;
    const Row first = args.rows[run.first_row + offset_in_run];
    const int first_key = cache.window_start(first.position);
    const auto last_seen_by = [&](int query) {
        if (!LOOKS_AHEAD) return first.position + query;
        return args.rows[run.first_row + offset_in_run + min(query, count - 1)].last_key;
    };
    const int last_key = last_seen_by(count - 1);

    // This lane's query. A lane past the end repeats the last one, and stores nothing.
    const int wave_first_query = wave_id() * MMA_DIM;
    const int own_query = min(wave_first_query + mma_lane(), count - 1);
    const int row = run.first_row + offset_in_run + own_query;
    const int first_seen = cache.window_start(first.position + own_query);
    const int last_seen = last_seen_by(own_query);
    const int last_seen_by_wave = last_seen_by(wave_first_query + MMA_DIM - 1);
    const Query query(args.q[row] + head * KEY_DIM);

    OnlineSoftmax softmax;
    for (int start = first_key / BLOCK_TOKENS * BLOCK_TOKENS; start <= last_key; start += BLOCK_TOKENS) {
        __syncthreads();
        const u32 block = block_table(args.rows, first, cache.pool)[start / BLOCK_TOKENS];
        tile.load_keys(cache, block, kv_head);
        tile.load_values(cache, block, kv_head, first_key - start, last_key - start);
        __syncthreads();
        // A wave with no queries, or whose queries all come before this tile, only helps to load it.
        if (wave_first_query >= count || start > last_seen_by_wave) continue;

        Accumulator scores[TOKEN_FRAGMENTS] = {};
        multiply_keys(tile, query, scores);
        score_and_mask(scores, args.scoring, start, first_seen, last_seen);
        softmax.add(tile, scores);
    }

    const float normalizer = softmax.normalizer(args.scoring, head);
    if (wave_first_query + mma_lane() >= count) return;
    Y* result = args.y[row] + head * VALUE_DIM + blockIdx.z * VALUE_SLICE;
#pragma unroll
    for (int d = 0; d < VALUE_FRAGMENTS; d++) {
#pragma unroll
        for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
            assign(result[d * MMA_DIM + accumulator_row(i)], softmax.output[d][i] * normalizer);
        }
    }
}
