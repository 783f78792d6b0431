//! Everything about running on a GPU that doesn't depend on its maker.
//!
//! A backend implements [`Driver`] and [`Compiler`] and wraps them in a [`Gpu`], which is a
//! [`Device`](celer_core::Device). This crate's portable providers then serve every op and weight format,
//! and the backend may register faster ones of its own.

// Copies to and from pinned memory outlive the calls that start them.
#![allow(unsafe_code)]

mod address;
mod builder;
mod cache;
mod declaration;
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
mod step;
mod structs;

pub use address::Address;
pub use builder::{Build, Builder, Launcher, Linker, Tensor};
pub use celer_gpu_runtime::layout::{KernelStruct, KernelValue};
pub use celer_gpu_runtime::{QUERY_RUN, SHORT_SPAN, StepShape, kernel_struct};
pub use device::Gpu;
pub use driver::{Compiler, Driver, Handle, Hardware, Stream};
pub use launch::{Arg, Launch};
pub use matrix::{TILE_COLS, TILE_ROWS, TiledMatrix};
pub use providers::attention::{portable_attention, with_cache};
pub use providers::product::{Operands, supports_matmul, supports_matmul_with_split_norm};
pub use providers::rope::RopeAppend;
pub use source::{HEADERS, KernelSource, SourceFile};
pub use step::DeviceStep;
pub use structs::{CacheArg, EpilogueArg, NormArg, RopeArg, RowsArg, ScoringArg, SlotsArg, TiledMatrixArg};

/// The [set](celer_core::Provider::set) of this crate's providers.
pub const PORTABLE: &str = "gpu";
