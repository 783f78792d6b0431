//! A provider for every op, and for products and attention a second one on cooperative matrices.

mod attention;
mod elementwise;
mod product;
mod recurrent;
mod reductions;

use celer_core::{Query, Support, require};

pub(crate) use self::reductions::greedy;

/// The [set](celer_core::Provider::set) of this crate's providers.
pub(crate) const SET: &str = "wgsl";
/// The feature that allows cooperative matrices.
pub(crate) const MATRICES: &str = "matrices";

/// Threads in a workgroup, unless a kernel has a reason to differ.
const THREADS: usize = 256;

/// Registers a provider for an op. Without a third argument, it supports every use.
macro_rules! provide {
    ($op:expr, $build:expr) => {
        provide!($op, $build, |_| Ok(()));
    };
    ($op:expr, $build:expr, $supports:expr) => {
        provide!($op, $build, $supports, "wgsl", 0);
    };
    ($op:expr, $build:expr, $supports:expr, $name:literal, $priority:literal) => {
        celer_core::inventory::submit!(celer_core::Provider {
            set: super::SET,
            op: $op.name,
            name: $name,
            priority: $priority,
            supports: $supports,
            build: &($build as crate::blueprint::Build),
        });
    };
}

use provide;

fn has_matrices(query: &Query) -> Support {
    require(query.abilities.has(MATRICES), "needs a device with cooperative matrices, at the fast precision")
}
