//! The CPU backend: a plain f32 reference for every op, and SIMD kernels that are picked at run time.
//!
//! A row's results are bit-identical whatever the row count, its neighbours or the number of threads, because every
//! kernel fixes the order of each sum.
//!
//! Any crate can add a kernel for an op of its own:
//!
//! ```
//! use celer_backend_cpu::{Kernel, Loader, provide};
//! use celer_core::{Call, Op};
//!
//! const POWER: Op<f32> = Op { name: "power", shapes: |_, inputs| Ok(inputs.to_vec()) };
//!
//! provide!(POWER, "plain", power);
//!
//! fn power(_: &mut Loader, call: &Call) -> anyhow::Result<Kernel> {
//!     let exponent = *call.node.expect(POWER)?;
//!     Ok(Box::new(move |step, inputs, outputs| {
//!         step.each_row(&mut outputs[0], |row, out| {
//!             out.iter_mut().zip(inputs[0].row(row)).for_each(|(y, x)| *y = x.powf(exponent));
//!         });
//!     }))
//! }
//! ```

#![allow(unsafe_code)]

mod cache;
mod cache_type;
mod device;
mod greedy;
mod kernel;
mod matmul;
mod matrix;
mod memory;
mod program;
mod records;
mod reference;
mod rows;
mod schedule;
mod shared;
mod simd;
mod state;
mod thread_pool;
mod tuned;
mod workspace;

/// For [`provide!`], so that its caller needs no dependency of its own.
#[doc(hidden)]
pub use celer_core;
pub use kernel::{Build, Kernel, Loader, SET, Step};
pub use rows::{Input, Output};
