// Ends each pass, so that the host can tell if one was abandoned.

@compute @workgroup_size(THREADS)
fn main() { passes[0] += 1u; }
