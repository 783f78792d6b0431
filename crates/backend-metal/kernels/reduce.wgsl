// Sums and maxima over a workgroup. Every thread must make the call, and every thread gets the result.

var<workgroup> subgroup_results: array<vec4f, max(THREADS / MIN_SUBGROUP_SIZE, 1u)>;

fn publish_subgroup_result(t: Thread, result: vec4f) {
  // The first barrier waits for the readers of the previous reduction.
  workgroupBarrier();
  if t.lane == 0u { subgroup_results[t.subgroup_id] = result; }
  workgroupBarrier();
}

fn workgroup_sum(t: Thread, value: f32) -> f32 {
  publish_subgroup_result(t, vec4f(subgroupAdd(value)));
  var total = 0.0;
  for (var i = 0u; i < t.num_subgroups; i++) { total += subgroup_results[i].x; }
  return total;
}

// Takes the maximum of each component separately.
fn workgroup_max(t: Thread, value: vec4f) -> vec4f {
  publish_subgroup_result(t, subgroupMax(value));
  var greatest = value;
  for (var i = 0u; i < t.num_subgroups; i++) { greatest = max(greatest, subgroup_results[i]); }
  return greatest;
}
