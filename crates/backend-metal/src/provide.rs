//! Registers a WGSL provider for an op.

use anyhow::Result;
use celer_core::Call;

use crate::builder::Builder;

/// The [set](celer_core::Provider::set) that WGSL providers belong to.
pub const KERNEL_SET: &str = "wgsl";

/// Adds the dispatches that compute one call of a plan. It runs once, when the model is loaded.
pub type Build = fn(&mut Builder, &Call) -> Result<()>;

/// Registers a [`Build`] function for an op, under a name. A priority and a
/// [test of support](celer_core::Provider::supports) may follow.
#[macro_export]
macro_rules! provide {
    ($op:expr, $name:expr, $build:expr) => {
        $crate::provide!($op, $name, $build, 0, |_| Ok(()));
    };
    ($op:expr, $name:expr, $build:expr, $priority:expr, $supports:expr) => {
        $crate::inventory::submit!($crate::Provider {
            set: $crate::KERNEL_SET,
            op: $op.name,
            name: $name,
            priority: $priority,
            supports: $supports,
            build: &($build as $crate::Build),
        });
    };
}
