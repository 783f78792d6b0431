//! The portable providers: one for every op, on any GPU.

pub(crate) mod attention;
pub(crate) mod elementwise;
mod norm;
pub(crate) mod product;
mod recurrent;
pub(crate) mod rope;
mod route;

/// Registers a portable provider for an op. Without a third argument, it supports every use.
macro_rules! provide {
    ($op:expr, $build:expr) => {
        provide!($op, $build, |_| Ok(()));
    };
    ($op:expr, $build:expr, $supports:expr) => {
        celer_core::inventory::submit!(celer_core::Provider {
            set: crate::PORTABLE,
            op: $op.name,
            name: "gpu-portable",
            priority: 0,
            supports: $supports,
            build: &($build as crate::Build),
        });
    };
}

use provide;
