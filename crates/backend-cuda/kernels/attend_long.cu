// Attention for long spans. A block takes one head of up to 128 rows of a span, and goes through their keys.
//
// Defines: KEY_DIM; QUERY_TILES, the tiles of 16 queries that a warp has; STEP_KEYS, which is one or two pages.
#include "flash.cuh"

constexpr int QUERIES = 128, THREADS = QUERIES / (16 * QUERY_TILES) * TEAM;
constexpr int PAGES = STEP_KEYS / BLOCK_TOKENS;

struct RowRun { int first, count; };

// The grid is heads, then runs of rows.
KERNEL(THREADS, KEY_DIM > 128 ? 1 : 2) attend_long(const Row* rows, const RowRun* runs, Rows<bf16> q, KvCache cache,
                                                   Scoring scoring, Rows<bf16> y) {
  DYNAMIC_SHARED(shared);
  bf16* queries = (bf16*)shared;
  bf16* keys = queries + QUERIES * PITCH;
  bf16* values = keys + STEP_KEYS * PITCH;

  // A span's last rows have the most keys, so they start first.
  const RowRun run = runs[gridDim.y - 1 - blockIdx.y];
  const Row row = rows[run.first];
  const u32* table = block_table(rows, row, cache.pool);
  const int head = blockIdx.x, kv_head = head / (gridDim.x / cache.heads);
  const int first_key = cache.window_start(row.position), last_key = row.position + run.count - 1;

  u32 blocks[PAGES];
  const auto find_blocks = [&](int start) {
#pragma unroll
    for (int page = 0; page < PAGES; page++) blocks[page] = table[min(start + page * BLOCK_TOKENS, last_key) / BLOCK_TOKENS];
  };
  const auto copy_pages = [&](bf16* to, int start) {
#pragma unroll
    for (int page = 0; page < PAGES; page++) {
      const int at = start + page * BLOCK_TOKENS;
      const bf16* from = to == keys ? cache.key(blocks[page], kv_head, 0) : cache.value(blocks[page], kv_head, 0);
      copy_heads<BLOCK_TOKENS, THREADS>(to + page * BLOCK_TOKENS * PITCH, from, first_key - at, last_key - at);
    }
    end_copy_group();
  };
  const auto await_copies = [] {
    await_copy_groups<0>();
    __syncthreads();
  };

  int start = first_key / STEP_KEYS * STEP_KEYS;
  find_blocks(start);
  await_inputs();
  for (int piece = threadIdx.x; piece < QUERIES * PIECES; piece += THREADS) {
    const int query = piece / PIECES, col = piece % PIECES * 8;
    copy_16(queries + query * PITCH + col, q[run.first + min(query, run.count - 1)] + head * KEY_DIM + col);
  }
  copy_pages(keys, start);

  Flash<QUERY_TILES, STEP_KEYS> flash;
  const int own = team_id() * 16 * QUERY_TILES, own_first = row.position + own, own_last = own_first + 16 * QUERY_TILES - 1;
  for (; start <= last_key; start += STEP_KEYS) {
    const bool needed = own < run.count && start <= own_last;
    await_copies();
    copy_pages(values, start);
    find_blocks(start + STEP_KEYS);
    if (needed) flash.score(queries + (own + lane_id() % 16) * PITCH, keys);
    await_copies();
    if (start + STEP_KEYS <= last_key) copy_pages(keys, start + STEP_KEYS);
    if (!needed) continue;
    const bool all_visible = start + STEP_KEYS - 1 <= own_first && start >= cache.window_start(own_last);
    flash.weigh(scoring, all_visible, [&](int query, int key) { return u32(own_first + query - start - key) < u32(cache.window); });
    flash.add_values(values);
  }
  start_next_kernel();

#pragma unroll
  for (int i = 0; i < 2 * QUERY_TILES; i++) {
    const int t = i / 2, half = i % 2, query = own + 8 * i + lane_id() / 4;
    const float total = lanes_sum<4>(flash.total[t][half]) + fast_exp2(scoring.sink(head) * LOG2_E - flash.top[t][half]);
    if (query >= run.count) continue;
    u32* result = (u32*)(y[run.first + query] + head * KEY_DIM) + lane_id() % 4;
    const float inverse = 1.0f / total;
#pragma unroll
    for (int d = 0; d < KEY_DIM / 8; d++) {
      result[4 * d] = to_pair(flash.sums[t][d][2 * half] * inverse, flash.sums[t][d][2 * half + 1] * inverse);
    }
  }
}
