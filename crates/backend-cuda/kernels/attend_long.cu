// Attention for long spans. A block takes one head of up to 128 rows of a span, and goes through their keys.
//
// Defines: those of flash.cuh; QUERY_TILES, the tiles of 16 queries that a warp has; STEP_KEYS, one or two pages.
#include "flash.cuh"

constexpr int QUERIES = 128, THREADS = QUERIES / (16 * QUERY_TILES) * WARP_SIZE;
constexpr int PAGES = STEP_KEYS / BLOCK_TOKENS;

struct RowRun { int first, count; };

// The grid is heads, then runs of rows.
KERNEL(THREADS, KEY_DIM > 128 ? 1 : 2) attend_long(const Row* rows, const RowRun* runs, Rows<bf16> q, KvCache cache,
                                                   Scoring scoring, Rows<bf16> y) {
  DYNAMIC_SHARED(shared);
  bf16* queries = (bf16*)shared;
  KV* keys = (KV*)(queries + QUERIES * Q_PITCH);
  KV* values = keys + STEP_KEYS * KV_PITCH;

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
  const auto copy_pages = [&](KV* to, int start) {
#pragma unroll
    for (int page = 0; page < PAGES; page++) {
      const int at = start + page * BLOCK_TOKENS;
      const Cached from(cache, to == keys ? KEY_SCALE : VALUE_SCALE, blocks[page], kv_head, 0);
      from.copy<BLOCK_TOKENS, THREADS>(to + page * BLOCK_TOKENS * KV_PITCH, first_key - at, last_key - at);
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
  constexpr int PIECES = KEY_DIM / Q_PIECE;
  for (int piece = threadIdx.x; piece < QUERIES * PIECES; piece += THREADS) {
    const int query = piece / PIECES, col = piece % PIECES * Q_PIECE;
    copy_16(queries + query * Q_PITCH + col, q[run.first + min(query, run.count - 1)] + head * KEY_DIM + col);
  }
  copy_pages(keys, start);

  Flash<QUERY_TILES, STEP_KEYS> flash;
  const int own = warp_id() * 16 * QUERY_TILES, own_first = row.position + own, own_last = own_first + 16 * QUERY_TILES - 1;
  for (; start <= last_key; start += STEP_KEYS) {
    const bool needed = own < run.count && start <= own_last;
    await_copies();
    copy_pages(values, start);
    find_blocks(start + STEP_KEYS);
    if (needed) flash.score([&](int query) { return queries + (own + query) * Q_PITCH; }, keys);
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
    const float total = warp_reduce_sum<4>(flash.total[t][half]) + fast_exp2(scoring.sink(head) * LOG2_E - flash.top[t][half]);
    if (query >= run.count) continue;
    u32* result = (u32*)(y[run.first + query] + head * KEY_DIM);
    const float inverse = 1.0f / total;
    flash.each_pair(t, half, [&](int pair, float a, float b) { result[pair] = to_pair(a * inverse, b * inverse); });
  }
}
