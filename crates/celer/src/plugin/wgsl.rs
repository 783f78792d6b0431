//! Gives an op a WGSL kernel, which the Metal and Vulkan backends both run.
//!
//! A provider's function is called once for each use of its op, when the model is loaded. It describes a
//! [`Shader`], which declares the constants, arguments and bindings that the WGSL text uses, and
//! says how many workgroups a step needs. A plugin's kernels always run with bounds checks.
//!
//! ```
//! use celer::Result;
//! use celer::plugin::wgsl::{self, Builder, Shader, Source};
//! use celer::plugin::{Call, Op};
//!
//! /// `[x]`: each row, rotated left by this many places.
//! const ROTATE: Op<usize> = Op { name: "rotate", shapes: |_, inputs| Ok(inputs.to_vec()) };
//!
//! const ROTATE_WGSL: Source = Source::new(
//!     "rotate",
//!     "@compute @workgroup_size(THREADS)
//!      fn main(t: Thread) {
//!        let row = t.workgroup_id.x;
//!        let col = t.workgroup_id.y * THREADS + thread_index(t);
//!        if col < args.y_width {
//!          y[y_at(row) + col] = x[x_at(row) + (col + args.places) % args.x_width];
//!        }
//!      }",
//! );
//!
//! wgsl::provide!(ROTATE, "plain", rotate);
//!
//! fn rotate(builder: &mut Builder, call: &Call) -> Result<()> {
//!     const THREADS: usize = 64;
//!     let shader = Shader::new(ROTATE_WGSL, THREADS)
//!         .u32_arg("places", *call.node.expect(ROTATE)?)
//!         .value("x", &call.inputs[0])
//!         .value("y", &call.outputs[0]);
//!     let workgroups_per_row = call.outputs[0].width.div_ceil(THREADS);
//!     builder.dispatch(shader, move |step| [step.rows, workgroups_per_row, 1])
//! }
//! # fn main() {}
//! ```

pub use celer_backend_metal::{BufferId, Build, Builder, DispatchStep, Grid, Shader, Source, provide};
