// Runs at the end of each compute pass. If the count falls behind the host's, the GPU has abandoned a pass.

@compute @workgroup_size(THREADS)
fn main() {
  pass_count[0] += 1u;
}
