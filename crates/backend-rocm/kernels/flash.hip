// Attention on the matrix cores, for the rows of long spans. A block takes up to 64 rows of one head, and each of
// its waves 16 of them, over one block of the cache at a time.
//
// Both products are found transposed. So a lane has one query throughout, its softmax needs next to no shuffles,
// and the first product's sums are already the second's operand.
//
// Defines: Y and CACHE, the types; KEY_DIM, VALUE_DIM, OWN_VALUE_DIM and SHARED_DIM; PART, the values that a block
// takes; RUN_BLOCKS, the blocks that share one of the step's runs.
#include "matrix.cuh"
#include "step.cuh"

constexpr int WAVES = 4, QUERIES = WAVES * SIDE, KEY_RUNS = BLOCK_TOKENS / SIDE;
// A wider query would not fit in registers, so it is read again for each block of keys.
constexpr bool KEEPS_QUERY = KEY_DIM <= 128;

typedef Cache<CACHE, KEY_DIM, OWN_VALUE_DIM> KvCache;
struct Run { int first, count; };

// PIECE neighbours of a cached token, as they are loaded.
template <class T> struct Cached {
  Piece piece;
  DEVICE Cached() {}
  DEVICE Cached(const T* elements, const float*) : piece(*(const Piece*)elements) {}
  DEVICE Piece widened() const { return piece; }
};

template <> struct Cached<i8> {
  Pack<u32, PIECE / 4> codes;
  float scale;
  DEVICE Cached() {}
  DEVICE Cached(const i8* elements, const float* scale) : codes(*(const Pack<u32, PIECE / 4>*)elements), scale(*scale) {}
  DEVICE float at(int i) const { return i8(codes.at[i / 4] >> i % 4 * 8) * scale; }
  DEVICE Piece widened() const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < PIECE / 2; i++) piece.at[i] = bf16_pair(at(2 * i), at(2 * i + 1));
    return piece;
  }
};

// Moves the pieces of a block's tokens, WIDTH elements each, with several loads in flight.
template <int WIDTH, class Load, class Store> DEVICE void copy(Load load, Store store) {
  constexpr int THREADS = WAVES * WAVE, COUNT = BLOCK_TOKENS * WIDTH / PIECE, BATCH = COUNT > 2 * THREADS ? 4 : 2;
#pragma unroll 1
  for (int first = threadIdx.x; first < COUNT; first += BATCH * THREADS) {
    // Past the end, a thread repeats its first piece.
    const auto place = [&](int i) { return first + i * THREADS < COUNT ? first + i * THREADS : first; };
    Cached<CACHE> pieces[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) pieces[i] = load(place(i));
    start_loads();
#pragma unroll
    for (int i = 0; i < BATCH; i++) store(place(i), pieces[i].widened());
  }
}

struct alignas(16) Staging {
  bf16 keys[BLOCK_TOKENS][KEY_DIM + PIECE];
  bf16 values[PART][BLOCK_TOKENS + PIECE];

  // Values outside `from..=to` may hold anything, and a weight of zero would not hide a NaN.
  DEVICE void fill(const KvCache& cache, u32 block, int head, int from, int to) {
    const CACHE* first_key = cache.key(block, head, 0);
    const auto key_scale = [&](int i) { return cache.scale(block, head, i / KEY_DIM, i % KEY_DIM < SHARED_DIM ? VALUE_SCALE : KEY_SCALE); };
    copy<KEY_DIM>([&](int at) { return Cached<CACHE>(first_key + at * PIECE, key_scale(at * PIECE)); },
                  [&](int at, Piece piece) { *(Piece*)&keys[at * PIECE / KEY_DIM][at * PIECE % KEY_DIM] = piece; });
    const int token = threadIdx.x % BLOCK_TOKENS;
    const CACHE* value = cache.value(block, head, token) + blockIdx.z * PART;
    const float* value_scale = cache.scale(block, head, token, VALUE_SCALE);
    const u32 keep = token >= from && token <= to ? ~0u : 0;
    copy<PART>([&](int at) { return Cached<CACHE>(value + at / BLOCK_TOKENS * PIECE, value_scale); },
               [&](int at, Piece piece) {
#pragma unroll
                 for (int i = 0; i < PIECE; i++) {
                   values[at / BLOCK_TOKENS * PIECE + i][token].bits = (piece.at[i / 2] & keep) >> i % 2 * 16;
                 }
               });
  }
};

// Combines the lanes that share a query.
template <class Combine> DEVICE float over_query(float x, Combine combine) {
#pragma unroll
  for (int step = SIDE; step < WAVE; step *= 2) x = combine(x, shuffle_xor(x, step));
  return x;
}

KERNEL(WAVES * WAVE) flash_attention(const Row* rows, const Run* runs, Rows<bf16> q, KvCache cache,
                                     Scoring scoring, Rows<Y> y) {
  __shared__ Staging staging;
  const Run run = runs[blockIdx.x / RUN_BLOCKS];
  const int skipped = blockIdx.x % RUN_BLOCKS * QUERIES, count = min(QUERIES, run.count - skipped);
  if (count <= 0) return;
  const Row first = rows[run.first + skipped];
  const int head = blockIdx.y, kv_head = head / (gridDim.y / cache.heads);
  const int own = min(wave_id() * SIDE + own_line(), count - 1), row = run.first + skipped + own;
  const int position = first.position + own, sees_from = cache.window_start(position);
  const int start = cache.window_start(first.position), last = first.position + count - 1;

  const bf16* query = q[row] + head * KEY_DIM;
  Operand kept[KEEPS_QUERY ? KEY_DIM / SIDE : 1];
#pragma unroll
  for (int k = 0; KEEPS_QUERY && k < KEY_DIM / SIDE; k++) kept[k] = load_operand(query + k * SIDE);

  Sums sums[PART / SIDE] = {};
  float top = NO_SCORE, total = 0;
  for (int base = start / BLOCK_TOKENS * BLOCK_TOKENS; base <= last; base += BLOCK_TOKENS) {
    __syncthreads();
    staging.fill(cache, block_table(rows, first, cache.pool)[base / BLOCK_TOKENS], kv_head, start - base, last - base);
    __syncthreads();
    if (wave_id() * SIDE >= count || base >= first.position + (wave_id() + 1) * SIDE) continue;

    Sums scores[KEY_RUNS] = {};
#pragma unroll KEEPS_QUERY ? KEY_DIM / SIDE : 2
    for (int k = 0; k < KEY_DIM / SIDE; k++) {
      const Operand part = KEEPS_QUERY ? kept[k] : load_operand(query + k * SIDE);
#pragma unroll
      for (int r = 0; r < KEY_RUNS; r++) {
        scores[r] = multiply(load_operand(&staging.keys[r * SIDE + own_line()][k * SIDE]), part, scores[r]);
      }
    }

    float new_top = top;
#pragma unroll
    for (int i = 0; i < KEY_RUNS * SUMS; i++) {
      const int key = base + i / SUMS * SIDE + sum_row(i % SUMS);
      // Further below NO_SCORE than exp can tell, so a query that sees nothing here adds nothing.
      const float score = key >= sees_from && key <= position ? scoring(scores[i / SUMS][i % SUMS]) : 2 * NO_SCORE;
      scores[i / SUMS][i % SUMS] = score;
      new_top = fmaxf(new_top, score);
    }
    new_top = over_query(new_top, [](float a, float b) { return fmaxf(a, b); });
    const float fade = expf(top - new_top);
    top = new_top;
    total *= fade;
    Operand weights[KEY_RUNS];
#pragma unroll
    for (int r = 0; r < KEY_RUNS; r++) {
#pragma unroll
      for (int i = 0; i < SUMS; i++) total += scores[r][i] = expf(scores[r][i] - top);
      weights[r] = transposed(scores[r]);
    }
#pragma unroll
    for (int d = 0; d < PART / SIDE; d++) {
      sums[d] *= fade;
#pragma unroll
      for (int r = 0; r < KEY_RUNS; r++) {
        sums[d] = multiply(load_operand(&staging.values[d * SIDE + own_line()][r * SIDE]), weights[r], sums[d]);
      }
    }
  }

  total = over_query(total, [](float a, float b) { return a + b; });
  const float factor = 1.0f / (total + expf(scoring.sink(head) - top));
  if (wave_id() * SIDE + own_line() >= count) return;
  Y* result = y[row] + head * VALUE_DIM + blockIdx.z * PART;
#pragma unroll
  for (int d = 0; d < PART / SIDE; d++) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) assign(result[d * SIDE + sum_row(i)], sums[d][i] * factor);
  }
}
