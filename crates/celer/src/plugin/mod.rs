//! What a crate needs to register a model, or an op with its kernels and its conformance cases.
//!
//! The manual's pages "Adding a model" and "Writing a kernel" show how.

// A fuzzer runs no GPU, so its build leaves the GPU backends out.
#![allow(unexpected_cfgs, reason = "cargo-fuzz sets `fuzzing`")]

pub mod gpu;
#[cfg(not(fuzzing))]
pub mod wgsl;

pub use celer_backend_cpu as cpu;
pub use celer_core::{
    Alias, Architecture, Attributes, Call, Config, DType, Declared, Derived, Graph, Kind, Node, Op, Origin,
    Paged, PagedId, Param, Pooling, Query, Readout, RecurrentId, Role, Rows, Shape, Support, Value, Values,
    View, Weights, inventory, ops, require, require_device,
};
pub use celer_layers as layers;

/// The cases with which `celer doctor` checks an op's kernels.
pub mod conformance {
    pub use celer_conformance::{Case, CaseBuilder, CaseSet, Cases, Form, Tolerance};
}
