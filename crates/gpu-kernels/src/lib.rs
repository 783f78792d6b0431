//! Everything about running on a GPU that doesn't depend on its maker.
//!
//! A backend implements [`Driver`] and [`Compiler`] and wraps them in a [`Gpu`], which is a
//! [`Device`](celer_core::Device). This crate's portable providers then serve every op and weight format,
//! and the backend may register faster ones of its own.

// Copies to and from pinned memory outlive the calls that start them.
#![allow(unsafe_code)]

mod builder;
mod cache;
mod device;
mod driver;
mod launch;
mod matrix;
mod memory;
mod program;
mod providers;
mod recording;
mod sampler;
mod source;
pub mod step;

pub use builder::{Build, Builder, Launcher, Linker, Tensor};
pub use device::Gpu;
pub use driver::{Address, Compiler, Driver, Handle, Hardware, Stream};
pub use launch::{Arg, Launch};
pub use matrix::{Matrix, TILE_COLS, TILE_ROWS};
pub use providers::attention::{CacheArg, ScoringArg, portable_attention, with_cache};
pub use providers::elementwise::Gate;
pub use providers::product::{Operands, Product, SPLIT_NORM_LINEAR, SlotsArg, Stack};
pub use providers::rope::RopeAppend;
pub use source::{File, HEADERS, Kernel};
pub use step::{QUERY_RUN, SHORT_SPAN, Shape, Step};

/// The [set](celer_core::Provider::set) of this crate's providers.
pub const PORTABLE: &str = "gpu";
