// What every kernel gets, whether it is built in or comes from a plugin.
//
// The host writes a kernel's constants, its `args` and its bindings ahead of this text; see src/shader.rs. What each
// built-in file includes is declared in src/kernels.rs.

// The argument of every entry point. Kernels assume no subgroup size, beyond the four lanes that WGSL promises.
struct Thread {
  @builtin(workgroup_id) workgroup_id: vec3u,
  @builtin(subgroup_id) subgroup_id: u32,
  @builtin(num_subgroups) num_subgroups: u32,
  @builtin(subgroup_size) subgroup_size: u32,
  @builtin(subgroup_invocation_id) lane: u32,
}

// A thread's index in its workgroup. Unlike `local_invocation_index`, it guarantees that neighbours share a subgroup.
fn thread_index(t: Thread) -> u32 {
  return t.subgroup_id * t.subgroup_size + t.lane;
}
