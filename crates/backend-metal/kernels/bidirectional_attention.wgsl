// Attention among the rows of each span, in both directions, with an online softmax.
//
// Four neighbouring lanes share a query, and take its vectors of four elements in turn. The workgroup copies the keys
// and values a tile at a time. The grid is (runs, heads, parts of a run).
//
// Constants from the host:
//   HEAD_DIM, TILE_KEYS
//   SHORT_SPANS   whether each run is one row of a short span, rather than a run of a long one
//   QUERY_LANES   four, which is as many as a subgroup is sure to have

const BLOCK_QUERIES = THREADS / QUERY_LANES;
const LANE_VECTORS = (HEAD_DIM + 4u * QUERY_LANES - 1u) / (4u * QUERY_LANES);
const HEAD_VECTORS = LANE_VECTORS * QUERY_LANES;

// All of these are rows of the step. The keys are those that some query of the block sees.
struct QueryBlock { first_query: u32, query_end: u32, first_key: u32, key_end: u32 }

var<workgroup> shared_block: QueryBlock;
var<workgroup> keys: array<vec4f, TILE_KEYS * HEAD_VECTORS>;
var<workgroup> values: array<vec4f, TILE_KEYS * HEAD_VECTORS>;

fn find_block(index: u32, part: u32) -> QueryBlock {
  var run: QueryRun;
  if SHORT_SPANS { run = QueryRun(short_span_row(index), 1u); } else { run = query_run_at(index); }
  let first_query = run.first_row + part * BLOCK_QUERIES;
  let query_end = min(first_query + BLOCK_QUERIES, run.first_row + run.rows);
  if first_query >= query_end { return QueryBlock(); }
  let text_start = span_start(run.first_row);
  let text_end = text_start + row_at(text_start).span_rows;
  let first_key = first_query - min(first_query - text_start, args.radius);
  return QueryBlock(first_query, query_end, first_key, query_end + min(text_end - query_end, args.radius));
}

// Whatever lies past the last key or past the end of a head becomes zero.
fn copy_tiles(t: Thread, kv_head: u32, start: u32, key_end: u32) {
  for (var index = thread_index(t); index < TILE_KEYS * HEAD_VECTORS; index += THREADS) {
    let row = start + index / HEAD_VECTORS;
    var key = vec4f();
    var value = vec4f();
    for (var j = 0u; j < 4u; j++) {  // unroll
      let dim = 4u * (index % HEAD_VECTORS) + j;
      if row < key_end && dim < HEAD_DIM {
        key[j] = k[k_at(row) + kv_head * HEAD_DIM + dim];
        value[j] = v[v_at(row) + kv_head * HEAD_DIM + dim];
      }
    }
    keys[index] = key;
    values[index] = value;
  }
}

fn score_of(product: f32, head: u32, query: u32, key: u32) -> f32 {
  if !HAS_BIAS { return product * args.scale; }
  let reach = i32(args.bias_reach);
  let place = u32(clamp(i32(key) - i32(query), -reach, reach) + reach);
  return fma(product, args.scale, bias[head * (2u * args.bias_reach + 1u) + place]);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  if thread_index(t) == 0u { shared_block = find_block(t.workgroup_id.x, t.workgroup_id.z); }
  let block = workgroupUniformLoad(&shared_block);
  if block.query_end == 0u { return; }
  let head = t.workgroup_id.y;
  let lane = thread_index(t) % QUERY_LANES;
  // Lanes that have no query of their own repeat the last one, and still take part in the copies.
  let own_row = block.first_query + thread_index(t) / QUERY_LANES;
  let row = min(own_row, block.query_end - 1u);

  var query: array<vec4f, LANE_VECTORS>;
  for (var i = 0u; i < 4u * LANE_VECTORS; i++) {
    let dim = 4u * (i / 4u * QUERY_LANES + lane) + i % 4u;
    if dim < HEAD_DIM { query[i / 4u][i % 4u] = q[q_at(row) + head * HEAD_DIM + dim]; }
  }

  var sums: array<vec4f, LANE_VECTORS>;
  var greatest = NO_SCORE;
  var total = 0.0;
  for (var start = block.first_key; start < block.key_end; start += TILE_KEYS) {
    workgroupBarrier();
    copy_tiles(t, head / (args.q_width / args.k_width), start, block.key_end);
    workgroupBarrier();
    for (var key = start; key < min(start + TILE_KEYS, block.key_end); key++) {
      let first_vector = (key - start) * HEAD_VECTORS + lane;
      var product = 0.0;
      for (var i = 0u; i < LANE_VECTORS; i++) { product += dot(query[i], keys[first_vector + i * QUERY_LANES]); }
      product += subgroupShuffleXor(product, 1u);
      product += subgroupShuffleXor(product, 2u);

      let is_visible = max(key, row) - min(key, row) <= args.radius;
      let score = select(NO_SCORE, score_of(product, head, row, key), is_visible);
      let new_greatest = max(greatest, score);
      let correction = share_of(greatest, new_greatest);
      let share = share_of(score, new_greatest);
      greatest = new_greatest;
      total = fma(total, correction, share);
      for (var i = 0u; i < LANE_VECTORS; i++) {
        sums[i] = sums[i] * correction + share * values[first_vector + i * QUERY_LANES];
      }
    }
  }

  if own_row >= block.query_end { return; }
  for (var i = 0u; i < 4u * LANE_VECTORS; i++) {
    let dim = 4u * (i / 4u * QUERY_LANES + lane) + i % 4u;
    if dim < HEAD_DIM { y[y_at(row) + head * HEAD_DIM + dim] = sums[i / 4u][i % 4u] / total; }
  }
}
