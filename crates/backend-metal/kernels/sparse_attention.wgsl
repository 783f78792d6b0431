// Attention over the groups of tokens that an indexer chose, and over the latest tokens. The grid is (rows, heads).
//
// A workgroup takes the visible entries in batches, with an online softmax. First each thread scores one entry, and
// then each adds up its own elements of all the batch's values.
//
// Constants from the host:
//   POOLED     whether a group is one entry in the cache's second head, rather than all its tokens
//   KV_HEADS

const THREAD_VECTORS = (VALUE_DIM + 4u * THREADS - 1u) / (4u * THREADS);

var<workgroup> batch_entries: array<Entry, THREADS>;
var<workgroup> batch_shares: array<f32, THREADS>;
var<workgroup> visible_count: u32;

// A query sees `of_groups` entries for its groups, and then the tokens from `first_latest` on.
struct Visible { of_groups: u32, first_latest: u32 }

fn visible_from(row: Row) -> Visible {
  let end = row.position + 1u;
  var groups = end / args.period;
  let first_latest = select(groups * args.period, end - min(end, args.latest), POOLED);
  if HAS_CHOSEN { groups = min(groups, args.chosen_width); }
  return Visible(groups * select(args.period, 1u, POOLED), first_latest);
}

fn visible_entry(row_index: u32, kv_head: u32, i: u32) -> Entry {
  let row = row_at(row_index);
  let visible = visible_from(row);
  if i >= visible.of_groups {
    return entry_at(row, select(kv_head, 0u, POOLED), visible.first_latest + i - visible.of_groups);
  }
  var group = select(i / args.period, i, POOLED);
  if HAS_CHOSEN { group = chosen[chosen_at(row_index) + group]; }
  if POOLED { return entry_at(row, 1u, (group + 1u) * args.period - 1u); }
  return entry_at(row, kv_head, group * args.period + i % args.period);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row_index = t.workgroup_id.x;
  let head = t.workgroup_id.y;
  let index = thread_index(t);
  if index == 0u {
    let row = row_at(row_index);
    let visible = visible_from(row);
    visible_count = visible.of_groups + row.position + 1u - visible.first_latest;
  }
  let count = workgroupUniformLoad(&visible_count);

  // A sink is a score with no value.
  var greatest = NO_SCORE;
  var total = 0.0;
  if HAS_SINKS {
    greatest = sinks[head];
    total = 1.0;
  }
  var sums: array<vec4f, THREAD_VECTORS>;
  for (var first = 0u; first < count; first += THREADS) {
    let entry = visible_entry(row_index, head * KV_HEADS / (args.q_width / KEY_DIM), min(first + index, count - 1u));
    let scaled = softcap(key_dot(q_at(row_index) + head * KEY_DIM, entry) * args.scale, args.cap);
    let score = select(NO_SCORE, scaled, first + index < count);
    let new_greatest = max(greatest, workgroup_max(t, vec4f(score)).x);
    let old_share = share_of(greatest, new_greatest);
    greatest = new_greatest;
    batch_entries[index] = entry;
    batch_shares[index] = share_of(score, greatest);
    // The barriers in this sum also publish the batch.
    total = fma(total, old_share, workgroup_sum(t, batch_shares[index]));

    for (var v = 0u; v < THREAD_VECTORS; v++) {
      let vector = v * THREADS + index;
      sums[v] *= old_share;
      for (var i = 0u; i < min(THREADS, count - first) && 4u * vector < VALUE_DIM; i++) {
        sums[v] += batch_shares[i] * load_entry_vec4(batch_entries[i], VALUE_START / 4u + vector);
      }
    }
  }

  for (var v = 0u; v < THREAD_VECTORS; v++) {
    for (var j = 0u; j < 4u; j++) {  // unroll
      let dim = 4u * (v * THREADS + index) + j;
      if dim < VALUE_DIM { y[y_at(row_index) + head * VALUE_DIM + dim] = sums[v][j] / total; }
    }
  }
}
