// Attention for any head size, without matrix instructions. A block takes one split of one row's keys, for some query
// heads that share them. Its warps take keys in turn, each with its own running softmax, and are merged at the end.
//
// Defines: Q, Y and CACHE, the types; KEY_DIM, VALUE_DIM, OWN_VALUE_DIM and SHARED_DIM; GQA_GROUP, a block's heads.
#include "splits.cuh"

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;

constexpr int WARPS = 8;
// Keys that a warp takes at once, so that their loads overlap.
constexpr int RUN = KEY_DIM > 256 ? 2 : 4;
// Neighbouring elements that a lane loads together.
constexpr int WIDE = (KEY_DIM | VALUE_DIM) % (4 * WARP_SIZE) == 0 ? 4 : (KEY_DIM | VALUE_DIM) % (2 * WARP_SIZE) == 0 ? 2 : 1;
constexpr int KEY_EACH = ceil_div(KEY_DIM, WARP_SIZE), VALUE_EACH = ceil_div(VALUE_DIM, WARP_SIZE);

// Where a lane's element `i` lies in a head.
DEVICE int element(int i) { return (i / WIDE * WARP_SIZE + lane_id()) * WIDE + i % WIDE; }

// A lane's share of a cached head of DIM elements.
template <int DIM> DEVICE void load_share(float* to, const CACHE* head) {
#pragma unroll
  for (int first = 0; first < ceil_div(DIM, WARP_SIZE); first += WIDE) {
    Pack<CACHE, WIDE> pack = {};
    if (element(first) < DIM) pack = *(const Pack<CACHE, WIDE>*)(head + element(first));
#pragma unroll
    for (int i = 0; i < WIDE; i++) to[first + i] = widen(pack.at[i]);
  }
}

// A lane's share of one token.
struct Token {
  float key[KEY_EACH], value[VALUE_EACH];

  DEVICE void load(const KvCache& cache, u32 block, int kv_head, int position) {
    load_share<KEY_DIM>(key, cache.key(block, kv_head, position));
    load_share<VALUE_DIM>(value, cache.value(block, kv_head, position));
    if (!KvCache::SCALED) return;
    const float key_scale = *cache.scale(block, kv_head, position, KEY_SCALE);
    const float value_scale = *cache.scale(block, kv_head, position, VALUE_SCALE);
#pragma unroll
    for (int i = 0; i < KEY_EACH; i++) key[i] *= element(i) < SHARED_DIM ? value_scale : key_scale;
#pragma unroll
    for (int i = 0; i < VALUE_EACH; i++) value[i] *= value_scale;
  }
};

// A lane's share of one head's running softmax.
struct Softmax {
  float query[KEY_EACH], sums[VALUE_EACH] = {}, top = NO_SCORE, total = 0;

  // Takes in the first `count` of the tokens.
  DEVICE void add(const Token (&tokens)[RUN], int count, const Scoring& scoring) {
    float scores[RUN], new_top = top;
#pragma unroll
    for (int j = 0; j < RUN; j++) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < KEY_EACH; i++) dot = fmaf(query[i], tokens[j].key[i], dot);
      scores[j] = scoring(warp_reduce_sum(dot));
      new_top = fmaxf(new_top, scores[j]);
    }
    const float fade = expf(top - new_top);
    top = new_top;
    total *= fade;
#pragma unroll
    for (int i = 0; i < VALUE_EACH; i++) sums[i] *= fade;
#pragma unroll
    for (int j = 0; j < RUN; j++) {
      const float weight = j < count ? expf(scores[j] - top) : 0.0f;
      total += weight;
#pragma unroll
      for (int i = 0; i < VALUE_EACH; i++) sums[i] = fmaf(weight, tokens[j].value[i], sums[i]);
    }
  }

  DEVICE void store(Partial& part) const {
    if (lane_id() == 0) part.top = top, part.total = total;
#pragma unroll
    for (int i = 0; i < VALUE_EACH; i++) {
      if (element(i) < VALUE_DIM) part.sums[element(i)] = sums[i];
    }
  }
};

// The grid is rows, runs of GQA_GROUP heads, and splits. `listed` picks the rows, unless it is null.
KERNEL(WARPS * WARP_SIZE) attention(const Row* rows, const u32* listed, Splits splits, Rows<Q> q, KvCache cache,
                               Scoring scoring, Rows<Y> y) {
  __shared__ Partial of_warp[WARPS];
  await_previous_kernel();
  const int r = listed ? listed[blockIdx.x] : blockIdx.x, split = blockIdx.z;
  const Row row = rows[r];
  const int start = cache.window_start(row.position), used = splits.used(row.position + 1 - start);
  if (split >= used) return;
  const u32* table = block_table(rows, row, cache.pool);
  const int first_head = blockIdx.y * GQA_GROUP, kv_head = blockIdx.y / (gridDim.y / cache.heads);

  Softmax heads[GQA_GROUP];
#pragma unroll
  for (int h = 0; h < GQA_GROUP; h++) {
#pragma unroll
    for (int i = 0; i < KEY_EACH; i++) {
      heads[h].query[i] = element(i) < KEY_DIM ? widen(q[r][(first_head + h) * KEY_DIM + element(i)]) : 0.0f;
    }
  }
  for (int first = start + (split * WARPS + warp_id()) * RUN; first <= row.position; first += used * WARPS * RUN) {
    Token tokens[RUN];
#pragma unroll
    for (int j = 0; j < RUN; j++) {
      // What lies past the last key may not be finite, so that key is read in its place.
      const int position = min(first + j, row.position);
      tokens[j].load(cache, table[position / BLOCK_TOKENS], kv_head, position);
    }
#pragma unroll
    for (int h = 0; h < GQA_GROUP; h++) heads[h].add(tokens, row.position + 1 - first, scoring);
  }

#pragma unroll
  for (int h = 0; h < GQA_GROUP; h++) {
    const int head = first_head + h;
    if (h > 0) __syncthreads();
    heads[h].store(of_warp[warp_id()]);
    __syncthreads();
    for (int i = threadIdx.x; i < VALUE_DIM; i += WARPS * WARP_SIZE) {
      const Merged whole = merge(of_warp, WARPS, i, splits.partials ? NO_SCORE : scoring.sink(head));
      if (!splits.partials) {
        assign(y[r][head * VALUE_DIM + i], whole.sum / whole.total);
        continue;
      }
      Partial& part = splits.of(blockIdx.x, head, gridDim.y * GQA_GROUP)[split];
      part.sums[i] = whole.sum;
      if (i == 0) part.top = whole.top, part.total = whole.total;
    }
  }
}
