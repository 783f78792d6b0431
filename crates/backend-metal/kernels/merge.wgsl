// Joins the splits of attention.wgsl. The grid is the rows of short spans, heads, and runs of a head's elements.
#include "scores.wgsl"

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let i = t.group.z * THREADS + index_of(t);
  if i >= VALUE_DIM { return; }
  let r = batch[args.short_rows + t.group.x];
  let head = t.group.y;
  let used = splits_used(row_at(r).position);

  // Every load is issued before any is needed, so a split that wasn't used rereads the last that was.
  var splits: array<vec3f, SPLITS>;
  var top = sink(head);
  for (var split = 0u; split < SPLITS; split++) {  // unroll
    let at = partial_at(t.group.x, head, min(split, used - 1u));
    splits[split] = vec3f(partials[at + i], partials[at + VALUE_DIM + 1u], partials[at + VALUE_DIM]);
    top = max(top, splits[split].z);
  }
  var sum_and_weight = vec2f(0.0, exp(sink(head) - top));
  for (var split = 0u; split < SPLITS; split++) {  // unroll
    if split < used { sum_and_weight += exp(splits[split].z - top) * splits[split].xy; }
  }
  y[y_at(r) + head * VALUE_DIM + i] = sum_and_weight.x / sum_and_weight.y;
}
