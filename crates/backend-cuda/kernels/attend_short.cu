// Attention for the rows of short spans, with the rotary turn and the cache append folded in.
//
// A block takes one cache head of one row, for all the query heads that share it, over one split of the keys.
// Where the splits lie depends on the row's position alone. Warps take 16 keys in turn, and fetch their first
// before the queries exist. The last block of a row and head to finish merges the splits.
//
// Defines: those of rope.cuh; Q, K and V, the types; SHARERS, the query heads for a cache head; WARPS; APPEND;
// HEAD_NORM.
#include "flash.cuh"
#include "rope.cuh"

constexpr int KEYS = 16, ROUND = WARPS * KEYS, THREADS = WARPS * TEAM;
constexpr int SHORT_SPAN = 8;

// Part of a softmax: a sum of weighted values, with weights relative to 2^top.
struct Part {
  float top = NO_SCORE, total = 0, sum = 0;

  DEVICE void merge(Part other) {
    const float best = fmaxf(top, other.top), own = fast_exp2(top - best), theirs = fast_exp2(other.top - best);
    *this = {best, fmaf(total, own, other.total * theirs), fmaf(sum, own, other.sum * theirs)};
  }
};

// One query head's part, for all its elements.
struct HeadPart {
  float sums[KEY_DIM], top, total;
  DEVICE Part at(int i) const { return {top, total, sums[i]}; }
};

union WarpMemory {
  struct { bf16 keys[KEYS * PITCH], values[KEYS * PITCH]; } stage;
  HeadPart parts[SHARERS];
};

struct Memory {
  WarpMemory warps[WARPS];
  bf16 queries[SHARERS * PITCH];
  // For this row, then for each before it in its span.
  Turn turns[SHORT_SPAN][ROPE_PAIRS + 1];
};

// The grid is cache heads, splits, and short rows.
KERNEL(THREADS, 2) attend_short(const Row* rows, const u32* short_rows, Rope rope, Rows<Q> q, HeadNorm q_norm, Rows<K> k,
                                HeadNorm k_norm, Rows<V> v, KvCache cache, Scoring scoring, HeadPart* split_parts,
                                u32* arrivals, Rows<bf16> y, int early) {
  DYNAMIC_SHARED(shared);
  Memory& memory = *(Memory*)shared;
  const int lane = lane_id(), warp = team_id(), kv_head = blockIdx.x, r = short_rows[blockIdx.z];
  const Row row = rows[r];
  const u32* table = block_table(rows, row, cache.pool);
  auto& stage = memory.warps[warp].stage;

  const int first_key = cache.window_start(row.position), origin = first_key / KEYS * KEYS;
  const int split_keys = ceil_div(row.position + 1 - origin, gridDim.y * ROUND) * ROUND;
  const int splits = ceil_div(row.position + 1 - origin, split_keys);
  const int begin = origin + blockIdx.y * split_keys, last = min(row.position, begin + split_keys - 1);
  if (early) start_next_kernel();
  // Leaving early would let two blocks of the next kernel share this SM.
  if (blockIdx.y >= splits) return await_inputs();

  // Keys from here on are written in this step.
  const int first_new = max(begin, row.span_position);
  int start = begin + warp * KEYS;
  const auto block_at = [&](int position) { return table[min(position, last) / BLOCK_TOKENS]; };
  const auto copy_keys = [&](u32 block, int at, int upto) {
    if (at <= last) copy_heads<KEYS, TEAM>(stage.keys, cache.key(block, kv_head, at), 0, upto - at);
    end_copy_group();
  };
  const auto copy_values = [&](u32 block, int at, int upto) {
    if (at <= last) copy_heads<KEYS, TEAM>(stage.values, cache.value(block, kv_head, at), 0, upto - at);
    end_copy_group();
  };
  if (!APPEND) await_inputs();
  copy_keys(block_at(start), start, APPEND ? first_new - 1 : last);
  copy_values(block_at(start), start, APPEND ? first_new - 1 : last);

  const int new_keys = APPEND ? max(0, last + 1 - first_new) : 0;
  for (int i = threadIdx.x; i < (row.position - row.span_position + 1) * ROPE_PAIRS; i += THREADS) {
    const int back = i / max(ROPE_PAIRS, 1), pair = i - back * ROPE_PAIRS;
    memory.turns[back][pair] = rope.turn(rows[r - back], pair);
  }
  Head q_gain, k_gain;
  if (HEAD_NORM) q_gain.load(q_norm.gain), k_gain.load(k_norm.gain);
  const u32 new_blocks[2] = {block_at(first_new), block_at(last)};
  await_copy_groups<0>();
  __syncthreads();
  await_inputs();
  start_next_kernel();

  // A warp for each query, new key and new value. Other rows of the span may store the very same key.
  for (int task = warp; task < SHARERS + 2 * new_keys; task += WARPS) {
    Head head;
    if (task < SHARERS) {
      head.load(q[r] + (kv_head * SHARERS + task) * KEY_DIM);
      if (HEAD_NORM) head.normalise(q_gain, q_norm.eps);
      head.turn(memory.turns[0]);
      head.store(memory.queries + task * PITCH);
      continue;
    }
    const bool is_key = (task - SHARERS) % 2 == 0;
    const int position = first_new + (task - SHARERS) / 2, back = row.position - position;
    if (is_key) {
      head.load(k[r - back] + kv_head * KEY_DIM);
      if (HEAD_NORM) head.normalise(k_gain, k_norm.eps);
      head.turn(memory.turns[back]);
    } else {
      head.load(v[r - back] + kv_head * KEY_DIM);
    }
    const u32 block = position / BLOCK_TOKENS == first_new / BLOCK_TOKENS ? new_blocks[0] : new_blocks[1];
    head.store(is_key ? cache.key(block, kv_head, position) : cache.value(block, kv_head, position));
    if (position - begin >= ROUND) continue;
    auto& fetched = memory.warps[(position - begin) / KEYS].stage;
    head.store((is_key ? fetched.keys : fetched.values) + position % KEYS * PITCH);
  }
  __syncthreads();

  Flash<1, KEYS> flash;
  u32 next_block = block_at(start + ROUND);
  for (; start <= last; start += ROUND) {
    const u32 block = next_block;
    next_block = block_at(start + 2 * ROUND);
    await_copy_groups<1>();
    __syncwarp();
    flash.score(memory.queries + min(lane % 16, SHARERS - 1) * PITCH, stage.keys);
    __syncwarp();
    copy_keys(block, start + ROUND, last);
    flash.weigh(scoring, false, [&](int, int key) { return start + key >= first_key && start + key <= last; });
    await_copy_groups<1>();
    __syncwarp();
    flash.add_values(stage.values);
    __syncwarp();
    copy_values(block, start + ROUND, last);
  }

#pragma unroll
  for (int half = 0; half < ceil_div(SHARERS, 8); half++) {
    const float total = lanes_sum<4>(flash.total[0][half]);
    if (lane / 4 + 8 * half >= SHARERS) continue;
    HeadPart& part = memory.warps[warp].parts[lane / 4 + 8 * half];
    if (lane % 4 == 0) part.top = flash.top[0][half], part.total = total;
#pragma unroll
    for (int i = 0; i < KEY_DIM / 4; i++) part.sums[i / 2 * 8 + 2 * (lane % 4) + i % 2] = flash.sums[0][i / 2][2 * half + i % 2];
  }
  __syncthreads();

  // From here a thread has a few elements of the result.
  constexpr int EACH = (SHARERS * KEY_DIM + THREADS - 1) / THREADS;
  const auto each_element = [&](auto visit) {
#pragma unroll
    for (int j = 0; j < EACH; j++) {
      const int element = j * THREADS + threadIdx.x;
      if (SHARERS * KEY_DIM % THREADS == 0 || element < SHARERS * KEY_DIM) visit(j, element / KEY_DIM, element % KEY_DIM);
    }
  };
  Part merged[EACH];
#pragma unroll
  for (int from = 0; from < WARPS; from++) {
    each_element([&](int j, int sharer, int i) { merged[j].merge(memory.warps[from].parts[sharer].at(i)); });
  }
  if (splits > 1) {
    const int group = blockIdx.z * gridDim.x + kv_head;
    HeadPart* parts = split_parts + (u64)group * gridDim.y * SHARERS;
    each_element([&](int j, int sharer, int i) {
      HeadPart& part = parts[blockIdx.y * SHARERS + sharer];
      part.sums[i] = merged[j].sum;
      if (i == 0) part.top = merged[j].top, part.total = merged[j].total;
      merged[j] = {};
    });
    if (!last_to_arrive(arrivals + group, splits)) return;
    // Several splits at once, so that their loads overlap.
    constexpr int RUN = EACH > 4 ? 2 : EACH > 2 ? 4 : 8;
    for (int first = 0; first < splits; first += RUN) {
      Part loaded[EACH][RUN];
#pragma unroll
      for (int s = 0; s < RUN; s++) {
        each_element([&](int j, int sharer, int i) { if (first + s < splits) loaded[j][s] = parts[(first + s) * SHARERS + sharer].at(i); });
      }
#pragma unroll
      for (int s = 0; s < RUN; s++) each_element([&](int j, int, int) { merged[j].merge(loaded[j][s]); });
    }
  }
  each_element([&](int j, int sharer, int i) {
    const int head = kv_head * SHARERS + sharer;
    merged[j].merge({scoring.sink(head) * LOG2_E, 1.0f, 0.0f});
    assign(y[r][head * KEY_DIM + i], merged[j].sum / merged[j].total);
  });
}
