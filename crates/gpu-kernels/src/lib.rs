//! The kernels and the launch logic that CUDA and HIP share.
//!
//! A backend implements [`Driver`] and [`Compiler`] and wraps them in a [`Gpu`], which is a
//! [`Device`](celer_core::Device). This crate's portable providers then serve every op and weight format,
//! and the backend may register faster ones of its own.
//!
//! An op reaches the GPU in three stages:
//!
//! 1. At load, its provider's [`Build`] function gets memory from a [`Builder`], chooses a [`KernelSource`] and
//!    returns a [`Launcher`].
//! 2. The first time that a step has some [`StepShape`], the launcher describes each [`Launch`], with its arguments
//!    in a struct from [`kernel_struct!`]. The backend's [`Linker`] may merge launches, and then any kernel that
//!    is new is compiled.
//! 3. Later steps of that shape replay those launches.
//!
//! A program that is [warmed up](celer_core::Program::warm_up) has compiled the kernels of every shape beforehand.

// Copies to and from pinned memory outlive the calls that start them.
#![allow(unsafe_code)]

mod address;
mod buckets;
mod builder;
mod c_strings;
mod cache;
mod context;
mod declaration;
mod device;
mod driver;
mod launch;
mod matrix;
mod memory;
mod pack;
mod parallel;
mod program;
mod provider;
mod providers;
mod recording;
mod sampler;
mod source;
mod step;
mod structs;
mod tables;
mod tensor;

pub use address::Address;
pub use builder::Builder;
pub use c_strings::CStrings;
pub use celer_gpu_runtime::layout::{KernelStruct, KernelValue};
pub use celer_gpu_runtime::step::{KEY_ALIGNMENT, KEY_WINDOW};
pub use celer_gpu_runtime::{QUERY_RUN, SHORT_SPAN, StepShape, kernel_struct, supports_format, whole_gain};
pub use device::Gpu;
pub use driver::{Compiler, Driver, Handle, Hardware, Stream};
pub use launch::{Arg, Forwarded, Launch, MAX_PATCHES};
pub use matrix::TiledMatrix;
pub use provider::{Build, BuildLinker, Launcher, Linker, PORTABLE};
pub use providers::attention::{portable_attention, with_cache};
pub use providers::bidirectional::Bidirectional;
pub use providers::delta_rule::{DeltaRuleArgs, SequentialDeltaRule};
pub use providers::latent_append::LATENT_APPEND_NAME;
pub use providers::matmul::{Operands, supports_matmul, supports_matmul_with_split_norm};
pub use providers::rope::{RopeAppend, RopeParts};
pub use providers::scan::{ScanArgs, SequentialScan};
pub use providers::split_merge::SplitMerge;
pub use source::{HEADERS, KernelSource, SourceFile};
pub use step::DeviceStep;
pub use structs::{
    CacheArg, EpilogueArg, NormArg, PositionScaleArg, RopeArg, RowsArg, ScoringArg, SlotsArg, SplitsArg,
    TILE_COLS, TILE_ROWS, TiledMatrixArg, WARP_SIZE,
};
pub use tensor::Tensor;

/// For [`provide!`], so that its caller needs no dependency of its own.
#[doc(hidden)]
pub use celer_core;
