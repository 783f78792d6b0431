// Sums and maxima over a workgroup. Every thread calls, and every thread gets the answer.
//
// Constants: THREADS; LEAST_SUBGROUP.

var<workgroup> of_subgroup: array<vec4f, max(THREADS / LEAST_SUBGROUP, 1u)>;

fn share(t: Thread, value: vec4f) {
  workgroupBarrier();
  if t.lane == 0u { of_subgroup[t.subgroup] = value; }
  workgroupBarrier();
}

fn workgroup_sum(t: Thread, value: f32) -> f32 {
  share(t, vec4f(subgroupAdd(value)));
  var sum = 0.0;
  for (var i = 0u; i < t.subgroups; i++) { sum += of_subgroup[i].x; }
  return sum;
}

fn workgroup_max(t: Thread, value: vec4f) -> vec4f {
  share(t, subgroupMax(value));
  var top = value;
  for (var i = 0u; i < t.subgroups; i++) { top = max(top, of_subgroup[i]); }
  return top;
}
