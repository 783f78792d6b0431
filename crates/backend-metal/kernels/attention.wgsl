// Attention with an online softmax (https://arxiv.org/abs/1805.02867), at any head size.
//
// A workgroup takes one row and four query heads of one GQA group, so that it reads each key and value once for the
// four. Scores, weights and queries are vectors with a component for each of those heads.
//
// With SHORT_SPANS, the grid is (rows of short spans, sets of four heads, splits), and attention_merge.wgsl combines
// the splits. Otherwise it is (rows of a query run, sets of four heads, query runs), and there is one split.
//
// The threads divide each chunk of keys in two ways. With heads of 128 elements:
//
//   scores: four lanes to a key                     values: a slice of 32 threads to a key
//
//           vec4 0  1  2  3  4  5 ...                       vec4 0   1  ...  31
//   key 0        0  1  2  3  0  1                   keys 0, 8    0   1  ...  31     slice 0
//   key 1        4  5  6  7  4  5                   keys 1, 9   32  33  ...  63     slice 1
//
// Constants from the host:
//   SHORT_SPANS
//   LANE_KEY_VECS   the vec4s of a key that one lane takes
//   VALUE_SLICES    the slices in a workgroup
//   SLICE_KEYS      the keys of a chunk that one slice takes

const HEADS = 4u;
const KEY_LANES = 4u;
const KEY_VECS = (KEY_DIM + 3u) / 4u;
const VALUE_VECS = (VALUE_DIM + 3u) / 4u;
const_assert THREADS == KEY_LANES * CHUNK_KEYS;

// Indexed by the element of a head, and padded with zeros.
var<workgroup> queries: array<vec4f, 4u * KEY_VECS>;
// The softmax's numerator for each key in the chunk.
var<workgroup> key_weights: array<vec4f, CHUNK_KEYS>;
// One head's weighted sums, indexed by [slice][element / 4].
var<workgroup> slice_sums: array<vec4f, THREADS>;
var<workgroup> slice_totals: array<vec4f, VALUE_SLICES>;

// What a workgroup computes. If the GQA group ends before four heads do, the rest repeat `last_head`.
struct Work {
  row_index: u32,
  row: Row,
  window_start: u32,
  split: u32,
  kv_head: u32,
  first_head: u32,
  last_head: u32,
}

// A thread's running softmax, over the keys of its slice.
struct Softmax {
  // The greatest score so far, in any slice. The other fields are relative to it.
  max_score: vec4f,
  total_weight: vec4f,
  // For each head, the weighted sum of this thread's vec4 of the values.
  sums: array<vec4f, HEADS>,
}

fn work_of(t: Thread, row_index: u32, row: Row, split: u32) -> Work {
  let group_size = gqa_group_size();
  let workgroups_per_group = ceil_div(group_size, HEADS);
  let kv_head = t.workgroup_id.y / workgroups_per_group;
  let first_head = kv_head * group_size + t.workgroup_id.y % workgroups_per_group * HEADS;
  let last_head = (kv_head + 1u) * group_size - 1u;
  return Work(row_index, row, window_start(row.position), split, kv_head, first_head, last_head);
}

fn stage_queries(t: Thread, work: Work) {
  for (var i = thread_index(t); i < 4u * KEY_VECS; i += THREADS) {
    var query = vec4f(0.0);
    for (var h = 0u; h < HEADS; h++) {  // unroll
      let head = min(work.first_head + h, work.last_head);
      if i < KEY_DIM { query[h] = q[q_at(work.row_index) + head * KEY_DIM + i]; }
    }
    queries[i] = query;
  }
  workgroupBarrier();
}

// An entry outside the window may hold anything, so the nearest one inside is read instead, and given no weight.
fn nearest_visible(work: Work, position: u32) -> u32 {
  return clamp(position, work.window_start, last_key_of(work.row));
}

// Four neighbouring lanes share a key, and each of them gets its scores.
fn key_scores(entry: Entry, lane: u32) -> vec4f {
  var dots = vec4f(0.0);
  for (var n = 0u; n < LANE_KEY_VECS; n++) {  // unroll
    let i = KEY_LANES * n + lane;
    if KEY_VECS % KEY_LANES == 0u || i < KEY_VECS {
      let at = 4u * i;
      dots += mat4x4f(queries[at], queries[at + 1u], queries[at + 2u], queries[at + 3u]) * load_entry_vec4(entry, i);
    }
  }
  dots += subgroupShuffleXor(dots, 1u);
  dots += subgroupShuffleXor(dots, 2u);
  return vec4f(score_of(dots.x), score_of(dots.y), score_of(dots.z), score_of(dots.w));
}

// Fills `key_weights` for the chunk that starts at `first_position`, and returns the new greatest score.
fn weigh_keys(t: Thread, work: Work, first_position: u32, max_score: vec4f) -> vec4f {
  let key = thread_index(t) / KEY_LANES;
  let lane = thread_index(t) % KEY_LANES;
  let position = first_position + key;
  let visible = nearest_visible(work, position);
  let scores = key_scores(entry_at(work.row, work.kv_head, visible), lane);
  let new_max = max(max_score, workgroup_max(t, scores));
  if lane == 0u { key_weights[key] = select(vec4f(0.0), exp(scores - new_max), visible == position); }
  workgroupBarrier();
  return new_max;
}

fn rescale(softmax: ptr<function, Softmax>, new_max: vec4f) {
  let factor = exp(softmax.max_score - new_max);
  softmax.max_score = new_max;
  softmax.total_weight *= factor;
  for (var h = 0u; h < HEADS; h++) {  // unroll
    softmax.sums[h] *= factor[h];
  }
}

fn accumulate_values(t: Thread, work: Work, first_position: u32, softmax: ptr<function, Softmax>) {
  let slice = thread_index(t) / VALUE_VECS;
  let i = thread_index(t) % VALUE_VECS;
  for (var n = 0u; n < SLICE_KEYS; n++) {  // unroll
    let key = n * VALUE_SLICES + slice;
    let entry = entry_at(work.row, work.kv_head, nearest_visible(work, first_position + key));
    let value = load_entry_vec4(entry, VALUE_START / 4u + i);
    let weight = select(vec4f(0.0), key_weights[key % CHUNK_KEYS], key < CHUNK_KEYS);
    softmax.total_weight += weight;
    for (var h = 0u; h < HEADS; h++) {  // unroll
      softmax.sums[h] = fma(vec4f(weight[h]), value, softmax.sums[h]);
    }
  }
}

// Stores element `i` of one head: as a split's partial result, or normalized as the final one.
fn store_element(t: Thread, work: Work, head: u32, i: u32, sum: f32, total_weight: f32, max_score: f32) {
  if SHORT_SPANS {
    let at = partial_at(t.workgroup_id.x, head, work.split);
    partials[at + i] = sum;
    if i == 0u {
      partials[at + PARTIAL_MAX] = max_score;
      partials[at + PARTIAL_TOTAL] = total_weight;
    }
  } else {
    let sink_weight = exp(min(sink_score(head) - max_score, MAX_EXP_ARGUMENT));
    y[y_at(work.row_index) + head * VALUE_DIM + i] = sum / (total_weight + sink_weight);
  }
}

// Adds up the slices, one head at a time, and stores the results.
fn reduce_slices(t: Thread, work: Work, softmax: ptr<function, Softmax>) {
  let index = thread_index(t);
  let own_slice = index / VALUE_VECS;
  if index % VALUE_VECS == 0u && own_slice < VALUE_SLICES { slice_totals[own_slice] = softmax.total_weight; }
  for (var h = 0u; h < HEADS; h++) {  // unroll
    let head = work.first_head + h;
    workgroupBarrier();
    slice_sums[index] = softmax.sums[h];
    workgroupBarrier();
    for (var i = index; i < VALUE_DIM && head <= work.last_head; i += THREADS) {
      var sum = 0.0;
      var total_weight = 0.0;
      for (var slice = 0u; slice < VALUE_SLICES; slice++) {
        sum += slice_sums[slice * VALUE_VECS + i / 4u][i % 4u];
        total_weight += slice_totals[slice][h];
      }
      store_element(t, work, head, i, sum, total_weight, softmax.max_score[h]);
    }
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  var row_index: u32;
  if SHORT_SPANS {
    row_index = short_span_row(t.workgroup_id.x);
  } else {
    let run = query_run_at(t.workgroup_id.z);
    if t.workgroup_id.x >= run.rows { return; }
    row_index = run.first_row + t.workgroup_id.x;
  }
  let row = row_at(row_index);
  let split = select(0u, t.workgroup_id.z, SHORT_SPANS);
  if split >= splits_used(row.position) { return; }
  let work = work_of(t, row_index, row, split);
  stage_queries(t, work);

  var softmax: Softmax;
  softmax.max_score = vec4f(NO_SCORE);
  let first_chunk = work.window_start / CHUNK_KEYS + split;
  for (var position = first_chunk * CHUNK_KEYS; position <= last_key_of(row); position += SPLITS * CHUNK_KEYS) {
    let new_max = weigh_keys(t, work, position, softmax.max_score);
    rescale(&softmax, new_max);
    accumulate_values(t, work, position, &softmax);
  }
  reduce_slices(t, work, &softmax);
}
