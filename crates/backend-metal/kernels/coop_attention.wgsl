// Attention for long spans on cooperative matrices. The grid is a run's QUERIES rows at a time, heads and runs.
//
// A subgroup keeps SIDE queries and their results in registers, as one of PARTS parts. WGSL can't rescale the rows
// of a cooperative matrix, so one sweep over the keys finds each row's greatest score and a second sums the values.
//
// Constants: those of scores.wgsl; SIDE, with the types Left, Right and Sums; PARTS; KEY_STEPS, VALUE_STEPS and
// BLOCK_STEPS, the matrices that span a key, a value and a block of tokens; STAGE_EACH, the fours that a thread stages.
#include "scores.wgsl"

const QUERIES = PARTS * SIDE;
// Threads that share a query's scores.
const SHARERS = THREADS / QUERIES;
// The paddings spread a matrix's rows over the memory banks.
const STRIDE = max(KEY_DIM, VALUE_DIM) + 8u;
const SCORE_STRIDE = BLOCK_TOKENS + 4u;
const WEIGHT_STRIDE = BLOCK_TOKENS + 8u;
// Large, so that the many small weights of a long context stay clear of f16's subnormals.
const TOP_WEIGHT = 16384.0;

// Queries, keys and values in turn.
var<workgroup> staged: array<f16, BLOCK_TOKENS * STRIDE>;
// Scores, and at the end results.
var<workgroup> scores: array<f32, QUERIES * SCORE_STRIDE>;
var<workgroup> weights: array<f16, QUERIES * WEIGHT_STRIDE>;
var<workgroup> of_thread: array<f32, THREADS>;

// The rows that a workgroup takes, and the positions that any of them sees.
struct Work { row: Row, first: u32, rows: u32, head: u32, start: u32, end: u32 }

alias Queries = array<Left, KEY_STEPS>;

fn load_queries(t: Thread, work: Work, part: u32, queries: ptr<function, Queries>) {
  for (var first = 0u; first < QUERIES; first += BLOCK_TOKENS) {
    for (var job = index_of(t); job < BLOCK_TOKENS * KEY_DIM; job += THREADS) {
      let r = work.first + min(first + job / KEY_DIM, work.rows - 1u);
      staged[job / KEY_DIM * STRIDE + job % KEY_DIM] = f16(q[q_at(r) + work.head * KEY_DIM + job % KEY_DIM]);
    }
    workgroupBarrier();
    if part * SIDE - first < BLOCK_TOKENS {
      for (var k = 0u; k < KEY_STEPS; k++) {  // unroll
        queries[k] = coopLoadT<Left>(&staged[(part * SIDE - first) * STRIDE + k * SIDE], STRIDE);
      }
    }
    workgroupBarrier();
  }
}

// Stages `dim` elements of each token in a block. One that is out of sight may hold anything, so it becomes zeros.
fn stage(t: Thread, work: Work, first: u32, start: u32, dim: u32) {
  let entry = entry_at(work.row, work.head / (heads() / args.cache_heads), first);
  for (var i = 0u; i < STAGE_EACH; i++) {  // unroll
    let job = 4u * (i * THREADS + index_of(t));
    let token = min(job / dim, BLOCK_TOKENS - 1u);
    let four = vec4h(four_at(Entry(entry.block, entry.start + token * ENTRY), (start + job % dim) / 4u));
    let seen = select(vec4h(0.0), four, first + token >= work.start && first + token < work.end);
    for (var c = 0u; c < 4u; c++) {  // unroll
      staged[token * STRIDE + job % dim + c] = seen[c];
    }
  }
}

// Fills `scores` with the products of the queries and a block's keys.
fn multiply_keys(t: Thread, work: Work, part: u32, first: u32, queries: ptr<function, Queries>, zero: Sums) {
  stage(t, work, first, 0u, KEY_DIM);
  workgroupBarrier();
  for (var n = 0u; n < BLOCK_STEPS; n++) {  // unroll
    var dots = zero;
    for (var k = 0u; k < KEY_STEPS; k++) {  // unroll
      dots = coopMultiplyAdd(queries[k], coopLoad<Right>(&staged[(n * STRIDE + k) * SIDE], STRIDE), dots);
    }
    coopStoreT(dots, &scores[(part * SCORE_STRIDE + n) * SIDE], SCORE_STRIDE);
  }
  workgroupBarrier();
}

fn attend(t: Thread, work: Work, first_part: u32) {
  let index = index_of(t);
  let part = (first_part + t.subgroup) % PARTS;
  let query = index / SHARERS;
  let position = work.row.position + min(query, work.rows - 1u);
  let start = window_start(position);
  let first_block = work.start / BLOCK_TOKENS * BLOCK_TOKENS;

  // WGSL has no way to fill a cooperative matrix but a load.
  for (var i = index; i < SIDE * SIDE; i += THREADS) { scores[i] = 0.0; }
  var queries: Queries;
  load_queries(t, work, part, &queries);
  let zero = coopLoadT<Sums>(&scores[0], SIDE);

  var top = sink(work.head);
  for (var first = first_block; first < work.end; first += BLOCK_TOKENS) {
    multiply_keys(t, work, part, first, &queries, zero);
    for (var key = index % SHARERS; key < BLOCK_TOKENS; key += SHARERS) {
      if first + key >= start && first + key <= position { top = max(top, score(scores[query * SCORE_STRIDE + key])); }
    }
  }
  of_thread[index] = top;
  workgroupBarrier();
  for (var i = 0u; i < SHARERS; i++) { top = max(top, of_thread[query * SHARERS + i]); }

  var total = 0.0;
  var sums: array<Sums, VALUE_STEPS>;
  for (var n = 0u; n < VALUE_STEPS; n++) {  // unroll
    sums[n] = zero;
  }
  for (var first = first_block; first < work.end; first += BLOCK_TOKENS) {
    multiply_keys(t, work, part, first, &queries, zero);
    stage(t, work, first, VALUE_START, VALUE_DIM);
    for (var key = index % SHARERS; key < BLOCK_TOKENS; key += SHARERS) {
      var weight = 0.0h;
      if first + key >= start && first + key <= position {
        weight = f16(exp(score(scores[query * SCORE_STRIDE + key]) - top) * TOP_WEIGHT);
      }
      weights[query * WEIGHT_STRIDE + key] = weight;
      total += f32(weight);
    }
    workgroupBarrier();
    for (var k = 0u; k < BLOCK_STEPS; k++) {  // unroll
      let left = coopLoadT<Left>(&weights[(part * WEIGHT_STRIDE + k) * SIDE], WEIGHT_STRIDE);
      for (var n = 0u; n < VALUE_STEPS; n++) {  // unroll
        sums[n] = coopMultiplyAdd(left, coopLoadT<Right>(&staged[(k * STRIDE + n) * SIDE], STRIDE), sums[n]);
      }
    }
    workgroupBarrier();
  }
  of_thread[index] = total;
  workgroupBarrier();
  total = exp(sink(work.head) - top) * TOP_WEIGHT;
  for (var i = 0u; i < SHARERS; i++) { total += of_thread[query * SHARERS + i]; }

  let computed = query < work.rows && query / SIDE - first_part < t.subgroups;
  for (var n = 0u; n < VALUE_STEPS; n++) {  // unroll
    coopStoreT(sums[n], &scores[part * SIDE * SCORE_STRIDE], SCORE_STRIDE);
    workgroupBarrier();
    for (var i = index % SHARERS; i < SIDE && computed; i += SHARERS) {
      y[y_at(work.first + query) + work.head * VALUE_DIM + n * SIDE + i] = scores[query * SCORE_STRIDE + i] / total;
    }
    workgroupBarrier();
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let run = run_at(t.group.z);
  let skipped = t.group.x * QUERIES;
  if skipped >= run.rows { return; }
  let row = row_at(run.first + skipped);
  let rows = min(run.rows - skipped, QUERIES);
  let work = Work(row, run.first + skipped, rows, t.group.y, window_start(row.position), row.position + rows);
  // Fewer subgroups than PARTS go round again. Any beyond it repeat another's work, and write the same values.
  for (var first_part = 0u; first_part < PARTS; first_part += t.subgroups) { attend(t, work, first_part); }
}
