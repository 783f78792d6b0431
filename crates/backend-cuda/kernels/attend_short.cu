// Attention for the rows of short spans, with the rotary turn and the cache append folded in.
//
// A block takes one cache head of one row, for all the query heads that share it, over one split of the keys.
// Where the splits lie depends on the row's position alone. Warps take KEYS keys in turn, and their first are
// fetched before the queries exist. The block of the last split merges the others.
//
// Defines: those of flash.cuh and rope.cuh; Q, K and V, the types; GQA_GROUP, the query heads for a cache head; WARPS;
// APPEND; HEAD_NORM; MEMORY_BYTES, the shared memory that the launch has.
#include "flash.cuh"
#include "merge.cuh"
#include "rope.cuh"

// The same bytes are in flight for either type of cache.
constexpr int KEYS = 32 / sizeof(KV), ROUND = WARPS * KEYS, THREADS = WARPS * WARP_SIZE;
constexpr int SHORT_SPAN = 8;

struct Work {
  const Row* rows;
  const u32* short_rows;  // null if all are
  int row_count, most_splits;
  Rope rope;
  Rows<Q> q;
  Norm q_norm;
  Rows<K> k;
  Norm k_norm;
  Rows<V> v;
  KvCache cache;
  Scoring scoring;
  Mailbox* mailboxes;
  Rows<bf16> y;
};

// One block's share. Blocks count through cache heads, then short rows, then splits. They start in that order, so
// a last split never waits for a block that has yet to start.
struct Split {
  const u32* table;
  int kv_head, r, position;
  int number, count, blocks_apart;
  int first_key;      // of the row
  int begin, last;    // of this split; it begins at a multiple of KEYS
  int first_new;      // its keys from here on are written in this step
  u32 new_blocks[2];  // the pages of the first and the last of those

  DEVICE u32 block_at(int key) const { return table[key / BLOCK_TOKENS]; }
};

DEVICE Split find_split(const Work& work, int index) {
  Split split;
  split.blocks_apart = work.cache.heads * work.row_count;
  split.number = index / split.blocks_apart;
  split.kv_head = index % work.cache.heads;
  split.r = index % split.blocks_apart / work.cache.heads;
  if (work.short_rows) split.r = work.short_rows[split.r];
  const Row row = work.rows[split.r];
  split.table = block_table(work.rows, row, work.cache.pool);
  split.position = row.position;
  split.first_key = work.cache.window_start(row.position);
  const int origin = split.first_key / KEYS * KEYS, keys = row.position + 1 - origin;
  const int each = ceil_div(keys, work.most_splits * ROUND) * ROUND;
  split.count = ceil_div(keys, each);
  split.begin = origin + split.number * each;
  split.last = min(row.position, split.begin + each - 1);
  split.first_new = max(split.begin, row.span_position);
  return split;
}

struct Memory {
  union {
    struct { KV keys[KEYS * KV_PITCH], values[KEYS * KV_PITCH]; } tile;
    struct { float sums[KEY_DIM], top, total; } parts[GQA_GROUP];
  } warps[WARPS];
  bf16 queries[GQA_GROUP * Q_PITCH];
  // For this row, then for each before it in its span.
  Rotation rotations[SHORT_SPAN][ROPE_PAIRS + 1];
  Split split;
};
static_assert(sizeof(Memory) <= MEMORY_BYTES);

// Starts a warp's copy of its keys or values from position `at` up to `last`.
DEVICE void fetch(KV* to, const Work& work, const Split& split, ScaleOf which, u32 block, int at, int last) {
  Cached(work.cache, which, block, split.kv_head, at).copy<KEYS, WARP_SIZE>(to, 0, last - at);
}

// Does all that needs no value of this step, with PREPARING_WARPS warps of which this is number `own_warp`.
template <int PREPARING_WARPS> DEVICE void prepare(const Work& work, int index, Memory& memory, int own_warp) {
  Split split = find_split(work, index);
  if (split.number < split.count) {
    // Keys that are written in this step are left as zero, and are put in later.
    const int last_old = min(split.last, split.first_new - 1);
    const u32 first_blocks = split.block_at(min(split.begin + lane_id() * KEYS, split.last));
    split.new_blocks[0] = split.block_at(min(split.first_new, split.last));
    split.new_blocks[1] = split.block_at(split.last);
    for (int i = own_warp * WARP_SIZE + lane_id(); i < (1 + max(0, split.position - split.first_new)) * ROPE_PAIRS; i += PREPARING_WARPS * WARP_SIZE) {
      const int back = i / max(ROPE_PAIRS, 1), pair = i - back * ROPE_PAIRS;
      memory.rotations[back][pair] = work.rope.rotation(work.rows[split.r - back], pair);
    }
#pragma unroll 1
    for (int warp = own_warp, at = split.begin + own_warp * KEYS; warp < WARPS && at <= split.last; warp += PREPARING_WARPS, at += PREPARING_WARPS * KEYS) {
      const u32 block = __shfl_sync(~0u, first_blocks, warp);
      fetch(memory.warps[warp].tile.keys, work, split, KEY_SCALE, block, at, last_old);
      fetch(memory.warps[warp].tile.values, work, split, VALUE_SCALE, block, at, last_old);
    }
  }
  if (own_warp == 0 && lane_id() == 0) memory.split = split;
  end_copy_group();
  await_copy_groups<0>();
}

// Brings in this step's queries, keys and values, a warp for each. Other rows of the span may store the very
// same key.
DEVICE void take_new_heads(const Work& work, const Split& split, Memory& memory) {
  const int new_keys = max(0, split.last + 1 - split.first_new);
  for (int task = warp_id(); task < GQA_GROUP + 2 * new_keys; task += WARPS) {
    Head head;
    if (task < GQA_GROUP) {
      head.load(work.q[split.r] + (split.kv_head * GQA_GROUP + task) * KEY_DIM);
      if (HEAD_NORM) head.normalise(work.q_norm);
      head.rotate(memory.rotations[0]);
      head.store(memory.queries + task * Q_PITCH);
      continue;
    }
    const bool is_key = (task - GQA_GROUP) % 2 == 0;
    const int position = split.first_new + (task - GQA_GROUP) / 2, back = split.position - position;
    const u32 block = position / BLOCK_TOKENS == split.first_new / BLOCK_TOKENS ? split.new_blocks[0] : split.new_blocks[1];
    const Cached cached(work.cache, is_key ? KEY_SCALE : VALUE_SCALE, block, split.kv_head, position);
    if (!APPEND) {
      head.load(cached.elements);
    } else if (is_key) {
      head.load(work.k[split.r - back] + split.kv_head * KEY_DIM);
      if (HEAD_NORM) head.normalise(work.k_norm);
      head.rotate(memory.rotations[back]);
    } else {
      head.load(work.v[split.r - back] + split.kv_head * KEY_DIM);
    }
    const float scale = !SCALED ? 1 : APPEND ? head.fit_int8<bf16>(0, KEY_DIM) : *cached.scales;
    if (APPEND) head.store(cached.elements);
    if (APPEND && SCALED && lane_id() == 0) *cached.scales = scale;
    if (position - split.begin >= ROUND) continue;
    auto& fetched = memory.warps[(position - split.begin) / KEYS];
    KV* rows = is_key ? fetched.tile.keys : fetched.tile.values;
    head.store(rows + position % KEYS * KV_PITCH);
    if (SCALED && lane_id() == 0) *scale_in(rows, position % KEYS) = scale;
  }
}

// Goes through this warp's keys, and leaves its part of the softmax where they were.
DEVICE void attend_warp(const Work& work, const Split& split, Memory& memory) {
  const int lane = lane_id();
  const Scoring scoring = work.scoring;
  auto& own = memory.warps[warp_id()];
  Flash<1, KEYS> flash;
  int start = split.begin + warp_id() * KEYS;
  const auto block_after = [&](int rounds) { return start + rounds * ROUND <= split.last ? split.block_at(start + rounds * ROUND) : 0; };
  for (u32 block = block_after(1); start <= split.last; start += ROUND) {
    const int next = start + ROUND;
    const u32 next_block = block_after(2);
    await_copy_groups<1>();
    __syncwarp();
    flash.score([&](int query) { return memory.queries + min(query, GQA_GROUP - 1) * Q_PITCH; }, own.tile.keys);
    __syncwarp();
    if (next <= split.last) fetch(own.tile.keys, work, split, KEY_SCALE, block, next, split.last);
    end_copy_group();
    flash.weigh(scoring, false, [&](int, int key) { return start + key >= split.first_key && start + key <= split.last; });
    await_copy_groups<1>();
    __syncwarp();
    flash.add_values(own.tile.values);
    __syncwarp();
    if (next <= split.last) fetch(own.tile.values, work, split, VALUE_SCALE, block, next, split.last);
    end_copy_group();
    block = next_block;
  }
#pragma unroll
  for (int half = 0; half < ceil_div(GQA_GROUP, 8); half++) {
    const float total = warp_reduce_sum<4>(flash.total[0][half]);
    if (lane / 4 + 8 * half >= GQA_GROUP) continue;
    auto& part = own.parts[lane / 4 + 8 * half];
    if (lane % 4 == 0) part.top = flash.top[0][half], part.total = total;
    flash.each_pair(0, half, [&](int pair, float a, float b) { ((float2*)part.sums)[pair] = {a, b}; });
  }
}

// Merges the warps' parts, a pair of elements a thread, and sends them on or merges the other splits' too.
DEVICE void merge_parts(const Work& work, const Split& split, int index, const Memory& memory) {
  constexpr int PAIRS_IN_ALL = GQA_GROUP * KEY_DIM / 2;
  const bool is_last = split.number + 1 == split.count;
#pragma unroll 1
  for (int pair = threadIdx.x; pair < PAIRS_IN_ALL; pair += THREADS) {
    const int group_head = 2 * pair / KEY_DIM, head = split.kv_head * GQA_GROUP + group_head;
    Part parts[WARPS + 1];
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      const auto& part = memory.warps[warp].parts[group_head];
      parts[warp] = {part.top, part.total, ((const float2*)part.sums)[pair % (KEY_DIM / 2)]};
    }
    if (is_last) parts[WARPS] = {work.scoring.sink(head) * LOG2_E, 1.0f};
    Part whole = merged(parts);

    Mailbox* mailbox = work.mailboxes + index * PAIRS_IN_ALL + pair;
    if (!is_last) {
      mailbox->send(whole);
      continue;
    }
    const int apart = split.blocks_apart * PAIRS_IN_ALL;
    whole = collect(whole, mailbox - split.number * apart, apart, split.number);
    const float inverse = __fdividef(1.0f, whole.total);
    ((u32*)work.y[split.r])[split.kv_head * PAIRS_IN_ALL + pair] = to_pair(whole.sums.x * inverse, whole.sums.y * inverse);
  }
}

// The rest, once the step's values exist and all the block's warps can see what `prepare` did.
DEVICE void attend(const Work& work, int index, Memory& memory) {
  const Split split = memory.split;
  if (split.number >= split.count) return;
  take_new_heads(work, split, memory);
  sync_first(THREADS);
  attend_warp(work, split, memory);
  sync_first(THREADS);
  merge_parts(work, split, index, memory);
}

#ifdef IN_CHAIN
struct Phase : BasePhase {
  static constexpr bool SCOUTED = true;

  DEVICE static void scout(const Record& record, u8* kept) {
    if (blockIdx.x < record.grid[0]) prepare<1>(*(const Work*)record.args, blockIdx.x, *(Memory*)kept, 0);
  }

  DEVICE static void run(const Record& record, Feed& feed) {
    const Work& work = *(const Work*)record.args;
    Memory& memory = *(Memory*)feed.kept;
    await_phase();
    for (int index = blockIdx.x; threadIdx.x < THREADS && index < record.grid[0]; index += gridDim.x) {
      if (index != blockIdx.x) {
        sync_first(THREADS);
        prepare<WARPS>(work, index, memory, warp_id());
        sync_first(THREADS);
      }
      attend(work, index, memory);
    }
  }
};
#else
KERNEL(THREADS, 2) attend_short(const __grid_constant__ Work work) {
  DYNAMIC_SHARED(shared);
  prepare<WARPS>(work, blockIdx.x, *(Memory*)shared, warp_id());
  __syncthreads();
  await_inputs();
  start_next_kernel();
  attend(work, blockIdx.x, *(Memory*)shared);
}
#endif
