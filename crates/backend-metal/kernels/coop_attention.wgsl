// Attention for long spans on cooperative matrices, tiled as in FlashAttention (https://arxiv.org/abs/2205.14135). The
// grid is (groups of QUERIES rows in a query run, slices of every head's value, query runs).
//
// An online softmax rescales each row's sums, and WGSL cannot rescale the rows of a cooperative matrix. So this kernel
// goes over the keys twice: once to find each row's greatest score, and once to sum the values.
//
// A workgroup's queries are cut into subtiles of FRAGMENT_SIZE rows. A subgroup keeps one subtile's queries and sums
// in registers, and takes the cache a block at a time:
//
//                queries      K^T       scores        weights       V          sums
//                 (f16)      (f16)       (f32)         (f16)      (f16)        (f32)
//   subtile 0   [ A A A ]   [ B B ]     [ C C ]  exp  [ A A ]   [ B B B ]    [ C C C ]
//   subtile 1   [ A A A ] x [ B B ]  =  [ C C ]  -->  [ A A ] x [ B B B ] => [ C C C ]
//   ...                     [ B B ]
//               registers   `staged`    `scores`     `weights`  `staged`     registers
//
// Each letter is one fragment. The step from scores to weights is scalar, with QUERY_THREADS threads to a query.
// `coopLoadT` and `coopStoreT` are row-major, and `coopLoad` is column-major, which transposes the keys.
//
// Constants from the host:
//   FRAGMENT_SIZE     with the types FragmentA, FragmentB and Accumulator
//   SUBTILES
//   KEY_SLICES, KEY_SLICE, VALUE_SLICE   a wide head, such as latent attention's, is taken in slices of these sizes
//   KEY_FRAGMENTS, VALUE_FRAGMENTS, BLOCK_FRAGMENTS   the fragments along each of those slices, and a block of tokens
//   THREAD_STAGE_VECS   the vec4s of a block that each thread stages

const QUERIES = SUBTILES * FRAGMENT_SIZE;
const QUERY_THREADS = THREADS / QUERIES;

// Each row is padded by 16 bytes, which spreads a fragment's rows over the memory banks.
const F16_PADDING = 8u;
const F32_PADDING = 4u;
const STAGE_STRIDE = max(KEY_SLICE, VALUE_SLICE) + F16_PADDING;
const SCORE_STRIDE = BLOCK_TOKENS + F32_PADDING;
const WEIGHT_STRIDE = BLOCK_TOKENS + F16_PADDING;

// The weight of the greatest score. It is large, so that the many small weights of a long context stay clear of f16's
// subnormals.
const MAX_WEIGHT = 16384.0;

// Holds queries, keys and values in turn, indexed by [token][element].
var<workgroup> staged: array<f16, BLOCK_TOKENS * STAGE_STRIDE>;
// Indexed by [query][key]. At the end, the sums pass through it on their way out.
var<workgroup> scores: array<f32, QUERIES * SCORE_STRIDE>;
// Indexed by [query][key].
var<workgroup> weights: array<f16, QUERIES * WEIGHT_STRIDE>;
// For reductions among the threads of a query.
var<workgroup> thread_results: array<f32, THREADS>;

// What a workgroup computes.
struct Work {
  first_row_index: u32,
  first_row: Row,
  rows: u32,
  head: u32,
  // Where its slice starts in a value.
  first_dim: u32,
  // Any of its queries sees only the positions from `start` up to `end`.
  start: u32,
  end: u32,
}

alias QueryFragments = array<array<FragmentA, KEY_FRAGMENTS>, KEY_SLICES>;

// Queries pass through `staged` to become f16, BLOCK_TOKENS at a time. Those past the last row repeat it.
fn load_queries(t: Thread, work: Work, subtile: u32, queries: ptr<function, QueryFragments>) {
  for (var first = 0u; first < QUERIES; first += BLOCK_TOKENS) {
    for (var slice = 0u; slice < KEY_SLICES; slice++) {  // unroll
      for (var job = thread_index(t); job < BLOCK_TOKENS * KEY_SLICE; job += THREADS) {
        let token = job / KEY_SLICE;
        let i = job % KEY_SLICE;
        let row_index = work.first_row_index + min(first + token, work.rows - 1u);
        staged[token * STAGE_STRIDE + i] = f16(q[q_at(row_index) + work.head * KEY_DIM + slice * KEY_SLICE + i]);
      }
      workgroupBarrier();
      // For a subtile that was staged earlier, the subtraction wraps.
      let first_token = subtile * FRAGMENT_SIZE - first;
      if first_token < BLOCK_TOKENS {
        for (var k = 0u; k < KEY_FRAGMENTS; k++) {  // unroll
          let start = first_token * STAGE_STRIDE + k * FRAGMENT_SIZE;
          queries[slice][k] = coopLoadT<FragmentA>(&staged[start], STAGE_STRIDE);
        }
      }
      workgroupBarrier();
    }
  }
}

// Stages `dim` elements of each entry in a block, from element `start` on. An entry that no query sees may hold
// anything, so it is staged as zeros.
fn stage_block(t: Thread, work: Work, block_position: u32, start: u32, dim: u32) {
  let first_entry = entry_at(work.first_row, work.head / gqa_group_size(), block_position);
  for (var n = 0u; n < THREAD_STAGE_VECS; n++) {  // unroll
    let job = 4u * (n * THREADS + thread_index(t));
    let token = min(job / dim, BLOCK_TOKENS - 1u);
    let i = job % dim;
    let entry = Entry(first_entry.block, first_entry.start + token * ENTRY_LEN);
    let loaded = vec4h(load_entry_vec4(entry, (start + i) / 4u));
    let position = block_position + token;
    let values = select(vec4h(0.0), loaded, position >= work.start && position < work.end);
    for (var c = 0u; c < 4u; c++) {  // unroll
      staged[token * STAGE_STRIDE + i + c] = values[c];
    }
  }
}

// Fills `scores` with the dot products of the queries and a block's keys.
fn multiply_keys(
  t: Thread, work: Work, subtile: u32, block_position: u32, queries: ptr<function, QueryFragments>, zero: Accumulator,
) {
  var dots: array<Accumulator, BLOCK_FRAGMENTS>;
  for (var slice = 0u; slice < KEY_SLICES; slice++) {  // unroll
    if slice > 0u { workgroupBarrier(); }
    stage_block(t, work, block_position, slice * KEY_SLICE, KEY_SLICE);
    workgroupBarrier();
    for (var n = 0u; n < BLOCK_FRAGMENTS; n++) {  // unroll
      if slice == 0u { dots[n] = zero; }
      for (var k = 0u; k < KEY_FRAGMENTS; k++) {  // unroll
        let keys = coopLoad<FragmentB>(&staged[(n * STAGE_STRIDE + k) * FRAGMENT_SIZE], STAGE_STRIDE);
        dots[n] = coopMultiplyAdd(queries[slice][k], keys, dots[n]);
      }
    }
  }
  for (var n = 0u; n < BLOCK_FRAGMENTS; n++) {  // unroll
    coopStoreT(dots[n], &scores[(subtile * SCORE_STRIDE + n) * FRAGMENT_SIZE], SCORE_STRIDE);
  }
  workgroupBarrier();
}

// A thread's share of the scalar work: every QUERY_THREADS-th key of one query, from `first_key` on.
struct Query { index: u32, first_key: u32, window_start: u32, last_key: u32 }

fn query_of(t: Thread, work: Work) -> Query {
  let index = thread_index(t) / QUERY_THREADS;
  let row = row_at(work.first_row_index + min(index, work.rows - 1u));
  return Query(index, thread_index(t) % QUERY_THREADS, window_start(row.position), last_key_of(row));
}

fn sees(query: Query, position: u32) -> bool {
  return position >= query.window_start && position <= query.last_key;
}

fn score_at(query: Query, key: u32) -> f32 {
  return score_of(scores[query.index * SCORE_STRIDE + key]);
}

// Fills in a thread's share of `weights`, and returns `total` with those weights added.
fn weigh_keys(query: Query, block_position: u32, max_score: f32, total: f32) -> f32 {
  var new_total = total;
  for (var key = query.first_key; key < BLOCK_TOKENS; key += QUERY_THREADS) {
    var weight = 0.0h;
    if sees(query, block_position + key) { weight = f16(exp(score_at(query, key) - max_score) * MAX_WEIGHT); }
    weights[query.index * WEIGHT_STRIDE + key] = weight;
    new_total += f32(weight);
  }
  return new_total;
}

// The greatest `value` among the threads of a query.
fn query_max(t: Thread, query: Query, value: f32) -> f32 {
  thread_results[thread_index(t)] = value;
  workgroupBarrier();
  var greatest = value;
  for (var i = 0u; i < QUERY_THREADS; i++) {
    greatest = max(greatest, thread_results[query.index * QUERY_THREADS + i]);
  }
  return greatest;
}

// The softmax's denominator: the sink's weight, and the weights that the threads of a query have added up.
fn query_total(t: Thread, work: Work, query: Query, max_score: f32, own_total: f32) -> f32 {
  thread_results[thread_index(t)] = own_total;
  workgroupBarrier();
  var total = exp(sink_score(work.head) - max_score) * MAX_WEIGHT;
  for (var i = 0u; i < QUERY_THREADS; i++) { total += thread_results[query.index * QUERY_THREADS + i]; }
  return total;
}

// Computes one subtile with each subgroup, from `first_subtile` on.
fn attend(t: Thread, work: Work, first_subtile: u32) {
  let subtile = (first_subtile + t.subgroup_id) % SUBTILES;
  let query = query_of(t, work);
  let first_block_position = work.start / BLOCK_TOKENS * BLOCK_TOKENS;

  // A load is the only way to fill a cooperative matrix in WGSL, so the zeros come from memory.
  for (var i = thread_index(t); i < FRAGMENT_SIZE * FRAGMENT_SIZE; i += THREADS) { scores[i] = 0.0; }
  var queries: QueryFragments;
  load_queries(t, work, subtile, &queries);
  let zero = coopLoadT<Accumulator>(&scores[0], FRAGMENT_SIZE);

  // The first pass finds the greatest score.
  var max_score = sink_score(work.head);
  for (var position = first_block_position; position < work.end; position += BLOCK_TOKENS) {
    multiply_keys(t, work, subtile, position, &queries, zero);
    for (var key = query.first_key; key < BLOCK_TOKENS; key += QUERY_THREADS) {
      if sees(query, position + key) { max_score = max(max_score, score_at(query, key)); }
    }
  }
  max_score = query_max(t, query, max_score);

  // The second pass computes the scores again, and sums the values.
  var own_total = 0.0;
  var sums: array<Accumulator, VALUE_FRAGMENTS>;
  for (var n = 0u; n < VALUE_FRAGMENTS; n++) {  // unroll
    sums[n] = zero;
  }
  for (var position = first_block_position; position < work.end; position += BLOCK_TOKENS) {
    multiply_keys(t, work, subtile, position, &queries, zero);
    stage_block(t, work, position, VALUE_START + work.first_dim, VALUE_SLICE);
    own_total = weigh_keys(query, position, max_score, own_total);
    workgroupBarrier();
    for (var k = 0u; k < BLOCK_FRAGMENTS; k++) {  // unroll
      let a = coopLoadT<FragmentA>(&weights[(subtile * WEIGHT_STRIDE + k) * FRAGMENT_SIZE], WEIGHT_STRIDE);
      for (var n = 0u; n < VALUE_FRAGMENTS; n++) {  // unroll
        let b = coopLoadT<FragmentB>(&staged[(k * STAGE_STRIDE + n) * FRAGMENT_SIZE], STAGE_STRIDE);
        sums[n] = coopMultiplyAdd(a, b, sums[n]);
      }
    }
    workgroupBarrier();
  }
  let total = query_total(t, work, query, max_score, own_total);

  // Which lane holds which element of a fragment is not specified, so the sums are normalized through memory.
  let was_computed = query.index < work.rows && query.index / FRAGMENT_SIZE - first_subtile < t.num_subgroups;
  for (var n = 0u; n < VALUE_FRAGMENTS; n++) {  // unroll
    coopStoreT(sums[n], &scores[subtile * FRAGMENT_SIZE * SCORE_STRIDE], SCORE_STRIDE);
    workgroupBarrier();
    let start = y_at(work.first_row_index + query.index) + work.head * VALUE_DIM + work.first_dim + n * FRAGMENT_SIZE;
    for (var i = query.first_key; i < FRAGMENT_SIZE && was_computed; i += QUERY_THREADS) {
      y[start + i] = scores[query.index * SCORE_STRIDE + i] / total;
    }
    workgroupBarrier();
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let run = query_run_at(t.workgroup_id.z);
  let rows_before = t.workgroup_id.x * QUERIES;
  if rows_before >= run.rows { return; }
  let row_index = run.first_row + rows_before;
  let row = row_at(row_index);
  let rows = min(run.rows - rows_before, QUERIES);
  let head = t.workgroup_id.y * VALUE_SLICE / VALUE_DIM;
  let first_dim = t.workgroup_id.y * VALUE_SLICE % VALUE_DIM;
  let end = last_key_of(row_at(row_index + rows - 1u)) + 1u;
  let work = Work(row_index, row, rows, head, first_dim, window_start(row.position), end);
  // The driver chooses the subgroup size. With fewer subgroups than subtiles, each takes several. With more, the
  // extra ones repeat another's work and write the same values.
  for (var first_subtile = 0u; first_subtile < SUBTILES; first_subtile += t.num_subgroups) {
    attend(t, work, first_subtile);
  }
}
