// The gated delta rule for long spans, a chunk of tokens at a time (https://arxiv.org/abs/2406.06484).
//
// Within a chunk, let g(j, i) be the decay after token j through token i. With q and k normalized, and S the state
// before the chunk:
//
//   d[i] = beta[i] * (v[i] - g(start, i) * k[i] S - sum over j < i of g(j, i) * (k[i] . k[j]) * d[j])
//   y[i] = g(start, i) * q[i] S + sum over j <= i of g(j, i) * (q[i] . k[j]) * d[j]
//   S    = g(start, last) * S + sum over j of g(j, last) * k[j]^T d[j]
//
// So the products with the state do not wait for each other, and a workgroup reads each query and key only once. As in
// span_recurrence.wgsl, four neighbouring lanes keep a column of the state. The grid is (groups of columns, heads,
// query runs), and only the first run of each span has work.
//
// Constants from the host:
//   KEY_DIM, VALUE_DIM
//   CHUNK_TOKENS, KEY_VECS
//   LANE_VECS   the vec4s of a column that one lane holds

const COLUMN_LANES = 4u;
const L2_NORM_EPS = 1e-6;

// The chunk's keys are the first of these vectors, and its queries the others.
const VECTORS = 2u * CHUNK_TOKENS;
// A vec4 of padding spreads the vectors over the memory banks.
var<workgroup> vectors: array<array<vec4f, KEY_VECS + 1u>, VECTORS>;
// The dot product of each two vectors.
var<workgroup> products: array<array<f32, VECTORS>, VECTORS>;
var<workgroup> decays: array<f32, CHUNK_TOKENS>;
var<workgroup> betas: array<f32, CHUNK_TOKENS>;
// For each vector, the factor on what it recalls of the state, and on each token's delta.
var<workgroup> recall_factors: array<f32, VECTORS>;
var<workgroup> delta_factors: array<array<f32, CHUNK_TOKENS>, VECTORS>;
// The factor on each token's delta as it joins the state.
var<workgroup> carries: array<f32, CHUNK_TOKENS>;

alias LaneVecs = array<vec4f, LANE_VECS>;

// Neighbouring rows of a span. The tokens past its end repeat its last one, with no effect on the state.
struct Chunk { first_row: u32, tokens: u32, head: u32 }

fn row_of(chunk: Chunk, token: u32) -> u32 {
  return chunk.first_row + min(token, chunk.tokens - 1u);
}

fn stage(t: Thread, chunk: Chunk) {
  let key_start = chunk.head / (args.a_width / (args.k_width / KEY_DIM)) * KEY_DIM;
  for (var job = thread_index(t); job < CHUNK_TOKENS * KEY_VECS; job += THREADS) {
    let token = job / KEY_VECS;
    let element = key_start + 4u * (job % KEY_VECS);
    let key = k_at(row_of(chunk, token)) + element;
    let query = q_at(row_of(chunk, token)) + element;
    vectors[token][job % KEY_VECS] = vec4f(k[key], k[key + 1u], k[key + 2u], k[key + 3u]);
    vectors[CHUNK_TOKENS + token][job % KEY_VECS] = vec4f(q[query], q[query + 1u], q[query + 2u], q[query + 3u]);
  }
  let token = thread_index(t);
  if token < CHUNK_TOKENS {
    let time_step = softplus(a[a_at(row_of(chunk, token)) + chunk.head] + dt_bias[chunk.head]);
    decays[token] = select(1.0, exp(-exp(a_log[chunk.head]) * time_step), token < chunk.tokens);
    betas[token] = select(0.0, sigmoid(b[b_at(row_of(chunk, token)) + chunk.head]), token < chunk.tokens);
  }
}

fn multiply_vectors(t: Thread) {
  for (var job = thread_index(t); job < VECTORS * VECTORS; job += THREADS) {
    var sums = vec4f(0.0);
    for (var i = 0u; i < KEY_VECS; i++) { sums = fma(vectors[job / VECTORS][i], vectors[job % VECTORS][i], sums); }
    products[job / VECTORS][job % VECTORS] = dot(sums, vec4f(1.0));
  }
}

// What a vector is multiplied by to normalize it.
fn norm_factor(vector: u32) -> f32 {
  return inverseSqrt((products[vector][vector] + L2_NORM_EPS) * select(f32(KEY_DIM), 1.0, vector < CHUNK_TOKENS));
}

// The decay over the tokens from `first` through `last`.
fn decay_over(first: u32, last: u32) -> f32 {
  var decay = 1.0;
  for (var token = first; token <= last; token++) { decay *= decays[token]; }
  return decay;
}

fn find_factors(t: Thread) {
  for (var job = thread_index(t); job < VECTORS * CHUNK_TOKENS; job += THREADS) {
    let vector = job / CHUNK_TOKENS;
    let source = job % CHUNK_TOKENS;
    let key_weight = norm_factor(source) * decay_over(source + 1u, vector % CHUNK_TOKENS);
    delta_factors[vector][source] = products[vector][source] * norm_factor(vector) * key_weight;
    if source == 0u { recall_factors[vector] = norm_factor(vector) * decay_over(0u, vector % CHUNK_TOKENS); }
    if vector == CHUNK_TOKENS - 1u { carries[source] = key_weight; }
  }
}

// Takes one column of the state through the staged chunk.
fn advance(chunk: Chunk, channel: u32, lane: u32, stores: bool, column: ptr<function, LaneVecs>) {
  var deltas: array<f32, CHUNK_TOKENS>;
  for (var token = 0u; token < CHUNK_TOKENS; token++) {  // unroll
    var by_key = vec4f(0.0);
    var by_query = vec4f(0.0);
    for (var i = 0u; i < LANE_VECS; i++) {  // unroll
      by_key = fma(vectors[token][COLUMN_LANES * i + lane], column[i], by_key);
      by_query = fma(vectors[CHUNK_TOKENS + token][COLUMN_LANES * i + lane], column[i], by_query);
    }
    var recalled = vec2f(dot(by_key, vec4f(1.0)), dot(by_query, vec4f(1.0)));
    recalled += subgroupShuffleXor(recalled, 1u);
    recalled += subgroupShuffleXor(recalled, 2u);
    recalled *= vec2f(recall_factors[token], recall_factors[CHUNK_TOKENS + token]);
    for (var source = 0u; source < CHUNK_TOKENS; source++) {  // unroll
      if source < token {
        recalled += vec2f(delta_factors[token][source], delta_factors[CHUNK_TOKENS + token][source]) * deltas[source];
      }
    }
    deltas[token] = betas[token] * (v[v_at(row_of(chunk, token)) + channel] - recalled.x);
    if stores && lane == 0u && token < chunk.tokens {
      y[y_at(chunk.first_row + token) + channel] = recalled.y + delta_factors[CHUNK_TOKENS + token][token] * deltas[token];
    }
  }

  let chunk_decay = decay_over(0u, CHUNK_TOKENS - 1u);
  for (var i = 0u; i < LANE_VECS; i++) {  // unroll
    column[i] *= chunk_decay;
    for (var token = 0u; token < CHUNK_TOKENS; token++) {  // unroll
      column[i] = fma(vectors[token][COLUMN_LANES * i + lane], vec4f(carries[token] * deltas[token]), column[i]);
    }
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let first_row = query_run_at(t.workgroup_id.z).first_row;
  let row = row_at(first_row);
  if !starts_span(row) { return; }
  let head = t.workgroup_id.y;
  let lane = thread_index(t) % COLUMN_LANES;
  // Lanes past the last column repeat it, and store nothing.
  let own_column = (t.workgroup_id.x * THREADS + thread_index(t)) / COLUMN_LANES;
  let column_index = min(own_column, VALUE_DIM - 1u);
  let stores = own_column == column_index;
  let lane_start = (head * KEY_DIM + 4u * lane) * VALUE_DIM + column_index;

  // A sequence starts from zeros, whatever its slot holds.
  var column: LaneVecs;
  for (var i = 0u; i < LANE_VECS; i++) {  // unroll
    for (var c = 0u; c < 4u; c++) {  // unroll
      if row.position > 0u { column[i][c] = state_load(row.slot, lane_start + (4u * COLUMN_LANES * i + c) * VALUE_DIM); }
    }
  }
  for (var done = 0u; done < row.span_rows; done += CHUNK_TOKENS) {
    let chunk = Chunk(first_row + done, min(row.span_rows - done, CHUNK_TOKENS), head);
    stage(t, chunk);
    workgroupBarrier();
    multiply_vectors(t);
    workgroupBarrier();
    find_factors(t);
    workgroupBarrier();
    advance(chunk, head * VALUE_DIM + column_index, lane, stores, &column);
    workgroupBarrier();
  }
  for (var i = 0u; i < LANE_VECS; i++) {  // unroll
    for (var c = 0u; c < 4u; c++) {  // unroll
      if stores { state_store(row.slot, lane_start + (4u * COLUMN_LANES * i + c) * VALUE_DIM, column[i][c]); }
    }
  }
}
