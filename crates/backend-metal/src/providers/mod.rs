//! The built-in providers: one for every op, and for matmul and attention a second one on cooperative matrices.

mod adapters;
mod attention;
mod elementwise;
mod embed;
mod encoder;
mod matmul;
mod norm;
mod recurrent;
mod rope;
mod route;
mod sampler;
mod shortlist;
mod sparse;
mod streams;
mod vision;

use celer_core::{Query, Support, require_device};

pub(crate) use self::sampler::add_sampler;

/// The device feature that allows cooperative matrices.
pub(crate) const COOPERATIVE_MATRICES: &str = "matrices";

/// The name of the providers that run on every adapter.
const PORTABLE: &str = "wgsl";
/// The name of those that use cooperative matrices, and the priority that puts them first.
const COOPERATIVE: &str = "wgsl-matrices";
const COOPERATIVE_PRIORITY: i32 = 10;

/// The threads in a workgroup, unless a kernel has a reason to differ.
const THREADS: usize = 256;
/// The threads in a small workgroup.
const MIN_THREADS: usize = 64;

/// The threads in a workgroup that has enough work for about `wanted` of them.
fn workgroup_size(wanted: usize) -> usize {
    wanted.next_power_of_two().clamp(MIN_THREADS, THREADS)
}

fn has_cooperative_matrices(query: &Query) -> Support {
    require_device(
        query.abilities.has(COOPERATIVE_MATRICES),
        "a device with cooperative matrices, at the fast precision",
    )
}
