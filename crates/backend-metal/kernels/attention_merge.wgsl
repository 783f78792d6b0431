// Combines the splits of attention.wgsl, rescaling each to the greatest score of them all. A thread takes one element,
// and the grid is (rows of short spans, heads, groups of elements).

struct Partial { sum: f32, total_weight: f32, max_score: f32 }

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let short_row = t.workgroup_id.x;
  let head = t.workgroup_id.y;
  let i = t.workgroup_id.z * THREADS + thread_index(t);
  if i >= VALUE_DIM { return; }
  let row_index = short_span_row(short_row);
  let used = splits_used(row_at(row_index).position);

  // With no branch here, every load is issued before any is needed. An unused split rereads the last used one.
  var splits: array<Partial, SPLITS>;
  var max_score = sink_score(head);
  for (var split = 0u; split < SPLITS; split++) {  // unroll
    let at = partial_at(short_row, head, min(split, used - 1u));
    splits[split] = Partial(partials[at + i], partials[at + PARTIAL_TOTAL], partials[at + PARTIAL_MAX]);
    max_score = max(max_score, splits[split].max_score);
  }

  var sum = 0.0;
  var total_weight = exp(sink_score(head) - max_score);
  for (var split = 0u; split < SPLITS; split++) {  // unroll
    if split < used {
      let factor = exp(splits[split].max_score - max_score);
      sum += factor * splits[split].sum;
      total_weight += factor * splits[split].total_weight;
    }
  }
  y[y_at(row_index) + head * VALUE_DIM + i] = sum / total_weight;
}
