// Attention for any head size, without matrix instructions.
//
// A block takes one split of one row's keys, for GQA_GROUP query heads that share a KV head. The keys are
// dealt out in runs of RUN, first among a block's warps and then among the splits:
//
//     keys   | warp 0 | warp 1 | ... | warp 0 | warp 1 | ... | warp 0 | ...
//            |        split 0        |        split 1        |  split 0 again
//
// Each warp keeps an online softmax of its own, and the block merges those at the end. If the keys are split,
// merge_splits.cu then merges the blocks.
//
// Online softmax: https://arxiv.org/abs/1805.02867
// Grouped-query attention: https://arxiv.org/abs/2305.13245
//
// Defines: Q, Y and CACHE, the types; KEY_DIM, VALUE_DIM, OWN_VALUE_DIM and SHARED_DIM; GQA_GROUP; WARPS;
// LOOKS_AHEAD; PARTIAL_BYTES, the room that the host gives each `Partial`.
#include "splits.cuh"

static_assert(sizeof(Partial) == PARTIAL_BYTES);

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;
HOST_STRUCT(AttentionArgs);

constexpr int THREADS = WARPS * WARP_SIZE;
// The keys that a warp takes at once, so that their loads overlap. Large heads leave registers for fewer.
constexpr int RUN = KEY_DIM > 256 ? 2 : 4;
// The elements of a key and of a value that one lane holds.
constexpr int KEY_EACH = ceil_div(KEY_DIM, WARP_SIZE), VALUE_EACH = ceil_div(VALUE_DIM, WARP_SIZE);

__host__ DEVICE constexpr bool divides_heads(int count) {
    return KEY_DIM % count == 0 && VALUE_DIM % count == 0;
}

// The neighbouring elements that a lane loads together.
constexpr int WIDE = divides_heads(4 * WARP_SIZE) ? 4 : divides_heads(2 * WARP_SIZE) ? 2 : 1;

// Where a lane's element `i` lies in a head. With WIDE = 2:
//
//     element   0 1   2 3         62 63    64 65
//             | L0  | L1  | ... |  L31   |  L0   | ...
//     i         0 1   0 1          0 1      2 3
DEVICE int element(int i) {
    return (i / WIDE * WARP_SIZE + lane_id()) * WIDE + i % WIDE;
}

// Loads a lane's share of a cached head of DIM elements.
template <int DIM>
DEVICE void load_share(float* to, const CACHE* head) {
#pragma unroll
    for (int first = 0; first < ceil_div(DIM, WARP_SIZE); first += WIDE) {
        Pack<CACHE, WIDE> pack = {};
        if (element(first) < DIM) pack = *(const Pack<CACHE, WIDE>*)(head + element(first));
#pragma unroll
        for (int i = 0; i < WIDE; i++) {
            to[first + i] = widen(pack.at[i]);
        }
    }
}

// A lane's share of one cached token.
struct Token {
    float key[KEY_EACH], value[VALUE_EACH];

    DEVICE void load(const KvCache& cache, u32 block, int kv_head, int position) {
        load_share<KEY_DIM>(key, cache.key(block, kv_head, position));
        load_share<VALUE_DIM>(value, cache.value(block, kv_head, position));
        if (!KvCache::SCALED) return;
        const float key_scale = *cache.scale(block, kv_head, position, KEY_SCALE);
        const float value_scale = *cache.scale(block, kv_head, position, VALUE_SCALE);
#pragma unroll
        for (int i = 0; i < KEY_EACH; i++) {
            key[i] *= element(i) < SHARED_DIM ? value_scale : key_scale;
        }
#pragma unroll
        for (int i = 0; i < VALUE_EACH; i++) {
            value[i] *= value_scale;
        }
    }
};

// A lane's share of one head's query, and of its `Partial` over the keys so far.
struct OnlineSoftmax {
    float query[KEY_EACH];
    float sums[VALUE_EACH] = {};
    float max_score = NO_SCORE;
    float total_weight = 0;

    DEVICE void load_query(const Q* row, int head) {
#pragma unroll
        for (int i = 0; i < KEY_EACH; i++) {
            query[i] = element(i) < KEY_DIM ? widen(row[head * KEY_DIM + element(i)]) : 0.0f;
        }
    }

    // Takes in the first `count` of the tokens.
    DEVICE void add(const Token (&tokens)[RUN], int count, const Scoring& scoring) {
        float scores[RUN], new_max = max_score;
#pragma unroll
        for (int j = 0; j < RUN; j++) {
            scores[j] = scoring(dot(tokens[j]));
            new_max = fmaxf(new_max, scores[j]);
        }
        raise_max(new_max);
#pragma unroll
        for (int j = 0; j < RUN; j++) {
            const float weight = j < count ? expf(scores[j] - max_score) : 0.0f;
            total_weight += weight;
#pragma unroll
            for (int i = 0; i < VALUE_EACH; i++) {
                sums[i] = fmaf(weight, tokens[j].value[i], sums[i]);
            }
        }
    }

    DEVICE void store(Partial& part) const {
        if (lane_id() == 0) {
            part.max_score = max_score;
            part.total_weight = total_weight;
        }
#pragma unroll
        for (int i = 0; i < VALUE_EACH; i++) {
            if (element(i) < VALUE_DIM) part.sums[element(i)] = sums[i];
        }
    }

private:
    DEVICE float dot(const Token& token) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < KEY_EACH; i++) {
            sum = fmaf(query[i], token.key[i], sum);
        }
        return warp_reduce_sum(sum);
    }

    // Makes the weights so far relative to a new maximum.
    DEVICE void raise_max(float new_max) {
        const float correction = expf(max_score - new_max);
        max_score = new_max;
        total_weight *= correction;
#pragma unroll
        for (int i = 0; i < VALUE_EACH; i++) {
            sums[i] *= correction;
        }
    }
};

// Merges the warps' partials of one head into the result, or into this split's partial.
DEVICE void merge_warps(const AttentionArgs& args, const Partial* warp_partials, int r, int head) {
    const bool is_split = args.splits.partials;
    for (int i = threadIdx.x; i < VALUE_DIM; i += THREADS) {
        // The sink counts once, in the last merge.
        const Merged merged =
            merge<WARPS>(warp_partials, WARPS, i, is_split ? NO_SCORE : args.scoring.sink(head));
        if (!is_split) {
            assign(args.y[r][head * VALUE_DIM + i], merged.mean());
            continue;
        }
        Partial& part = args.splits.of(blockIdx.x, head, gridDim.y * GQA_GROUP)[blockIdx.z];
        part.sums[i] = merged.sum;
        if (i == 0) {
            part.max_score = merged.max_score;
            part.total_weight = merged.total_weight;
        }
    }
}

// The grid is rows, groups of heads, and splits.
KERNEL(THREADS) attention(AttentionArgs args) {
    __shared__ Partial warp_partials[WARPS];
    await_previous_kernel();
    const int r = args.listed ? args.listed[blockIdx.x] : blockIdx.x;
    const int split = blockIdx.z;
    const Row row = args.rows[r];
    const int first_key = args.cache.window_start(row.position);
    const int last_key = last_key_of<LOOKS_AHEAD>(row);
    const int splits = args.splits.used(row.position + 1 - first_key);
    if (split >= splits) return;
    const u32* table = block_table(args.rows, row, args.cache.pool);
    const int first_head = blockIdx.y * GQA_GROUP;
    const int kv_head = blockIdx.y / (gridDim.y / args.cache.heads);

    OnlineSoftmax heads[GQA_GROUP];
#pragma unroll
    for (int h = 0; h < GQA_GROUP; h++) {
        heads[h].load_query(args.q[r], first_head + h);
    }

    const int first_run = first_key + (split * WARPS + warp_id()) * RUN;
    for (int run = first_run; run <= last_key; run += splits * WARPS * RUN) {
        Token tokens[RUN];
#pragma unroll
        for (int j = 0; j < RUN; j++) {
            // What lies past the last key may not be finite, so that key is read in its place.
            const int position = min(run + j, last_key);
            tokens[j].load(args.cache, table[position / BLOCK_TOKENS], kv_head, position);
        }
#pragma unroll
        for (int h = 0; h < GQA_GROUP; h++) {
            heads[h].add(tokens, last_key + 1 - run, args.scoring);
        }
    }

#pragma unroll
    for (int h = 0; h < GQA_GROUP; h++) {
        // The heads use the same shared memory, one after another.
        if (h > 0) __syncthreads();
        heads[h].store(warp_partials[warp_id()]);
        __syncthreads();
        merge_warps(args, warp_partials, r, first_head + h);
    }
}
