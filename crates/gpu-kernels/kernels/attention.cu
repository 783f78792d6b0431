// Attention for any head size, without matrix instructions. A block takes one head of one row. Its teams take
// keys in turn, each with its own running softmax, and are merged at the end.
//
// Defines: Q, Y and CACHE, the types; KEY_DIM, VALUE_DIM and OWN_VALUE_DIM.
#include "step.cuh"

constexpr int TEAMS = 8;
// Keys that a team takes at once, so that their loads overlap.
constexpr int RUN = 4;
constexpr int KEY_EACH = (KEY_DIM + TEAM - 1) / TEAM, VALUE_EACH = (VALUE_DIM + TEAM - 1) / TEAM;

// `listed` picks the rows, unless it is null.
KERNEL(TEAMS * TEAM) attention(const Row* rows, const u32* listed, Rows<Q> q, Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> cache,
                               Scoring scoring, Rows<Y> y) {
  __shared__ float tops[TEAMS], totals[TEAMS], sums[TEAMS][VALUE_DIM];
  take_turn();
  const int r = listed ? listed[blockIdx.x] : blockIdx.x;
  const Row row = rows[r];
  const u32* table = block_table(rows, row, cache.pool);
  const int head = blockIdx.y, kv_head = head / (gridDim.y / cache.heads), lane = lane_id();

  float query[KEY_EACH], sum[VALUE_EACH] = {}, top = NO_SCORE, total = 0;
#pragma unroll
  for (int i = 0; i < KEY_EACH; i++) {
    query[i] = i * TEAM + lane < KEY_DIM ? widen(q[r][head * KEY_DIM + i * TEAM + lane]) : 0.0f;
  }
  for (int first = cache.window_start(row.position) + team_id() * RUN; first <= row.position; first += TEAMS * RUN) {
    float scores[RUN], new_top = top;
#pragma unroll
    for (int j = 0; j < RUN; j++) {
      const int position = min(first + j, row.position);
      const CACHE* key = cache.key(table[position / BLOCK_TOKENS], kv_head, position);
      float dot = 0;
#pragma unroll
      for (int i = 0; i < KEY_EACH; i++) {
        if (i * TEAM + lane < KEY_DIM) dot = fmaf(query[i], widen(key[i * TEAM + lane]), dot);
      }
      scores[j] = scoring(lanes_sum(dot));
      new_top = fmaxf(new_top, scores[j]);
    }
    const float fade = expf(top - new_top);
    top = new_top;
    total *= fade;
#pragma unroll
    for (int i = 0; i < VALUE_EACH; i++) sum[i] *= fade;
#pragma unroll
    for (int j = 0; j < RUN; j++) {
      const int position = min(first + j, row.position);
      const CACHE* value = cache.value(table[position / BLOCK_TOKENS], kv_head, position);
      const float weight = first + j <= row.position ? expf(scores[j] - top) : 0.0f;
      total += weight;
#pragma unroll
      for (int i = 0; i < VALUE_EACH; i++) {
        if (i * TEAM + lane < VALUE_DIM) sum[i] = fmaf(weight, widen(value[i * TEAM + lane]), sum[i]);
      }
    }
  }

  if (lane == 0) tops[team_id()] = top, totals[team_id()] = total;
#pragma unroll
  for (int i = 0; i < VALUE_EACH; i++) {
    if (i * TEAM + lane < VALUE_DIM) sums[team_id()][i * TEAM + lane] = sum[i];
  }
  __syncthreads();
  top = scoring.sink(head);
  for (int team = 0; team < TEAMS; team++) top = fmaxf(top, tops[team]);
  for (int i = threadIdx.x; i < VALUE_DIM; i += blockDim.x) {
    float result = 0;
    total = expf(scoring.sink(head) - top);
    for (int team = 0; team < TEAMS; team++) {
      const float weight = expf(tops[team] - top);
      result = fmaf(weight, sums[team][i], result);
      total = fmaf(weight, totals[team], total);
    }
    assign(y[r][head * VALUE_DIM + i], result / total);
  }
}
