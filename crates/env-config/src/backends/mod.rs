//! The settings of the GPU backends that come with celer.
//!
//! They join through the registry, as an outside backend's do, and no other module names them. They are in this
//! crate so that `cargo xtask` and the fuzzers can check them without building a backend.

pub mod cuda;
pub mod rocm;
