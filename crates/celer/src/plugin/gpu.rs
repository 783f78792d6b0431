//! What a crate needs to give its own op a kernel for NVIDIA and AMD GPUs.
//!
//! The kernel is written once, in the C++ that CUDA and HIP share, and celer compiles it for the device that it
//! finds. It has three parts:
//!
//! 1. Its arguments are one struct, which [`kernel_struct!`] declares in Rust. In the kernel's text,
//!    `HOST_STRUCT` generates the same struct, with assertions that the two layouts agree.
//! 2. Its text is a [`SourceFile`]. Including `common.cuh` gives it `KERNEL`, `Rows<T>`, `widen`, `assign` and
//!    the warp reductions. The kernel must call `await_previous_kernel` before it touches a value, because it
//!    may start while the kernel before it is still running.
//! 3. A function that [`provide!`] registers runs once for each use of the op, at load. It finds the op's values
//!    with a [`Builder`], and returns a [`Launcher`], which describes the launches for a step.
//!
//! ```
//! use celer::Result;
//! use celer::plugin::gpu::{self, Builder, KernelSource, Launcher, RowsArg, SourceFile};
//! use celer::plugin::{Call, Op};
//!
//! /// `[x]`: each row, rotated left by this many places.
//! const ROTATE: Op<usize> = Op { name: "rotate", shapes: |_, inputs| Ok(inputs.to_vec()) };
//!
//! gpu::kernel_struct! {
//!     struct RotateArgs {
//!         x: RowsArg as "Rows<X>",
//!         y: RowsArg as "Rows<Y>",
//!         places: i32,
//!     }
//! }
//!
//! const SOURCE: SourceFile = SourceFile {
//!     name: "rotate.cu",
//!     text: r#"
//!         #include "common.cuh"
//!
//!         HOST_STRUCT(RotateArgs);
//!
//!         // A block takes a row.
//!         KERNEL(THREADS) rotate(RotateArgs args) {
//!             await_previous_kernel();
//!             const int row = blockIdx.x;
//!             for (int col = threadIdx.x; col < args.y.width; col += THREADS) {
//!                 assign(args.y[row][col], widen(args.x[row][(col + args.places) % args.x.width]));
//!             }
//!         }
//!     "#,
//! };
//!
//! gpu::provide!(ROTATE, "plain", build);
//!
//! fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
//!     const THREADS: usize = 256;
//!     let places = *call.node.expect(ROTATE)?;
//!     let [x] = builder.tensors(&call.inputs);
//!     let [y] = builder.tensors(&call.outputs);
//!     let kernel = KernelSource::new(SOURCE, "rotate")
//!         .define("X", x.dtype)
//!         .define("Y", y.dtype)
//!         .define("THREADS", THREADS);
//!     let args = RotateArgs { x: x.arg(), y: y.arg(), places: places as i32 };
//!     Ok(Box::new(move |step, launches| {
//!         launches.push(kernel.launch([step.count(x.rows), 1, 1], THREADS).args(args));
//!     }))
//! }
//! # fn main() {}
//! ```

pub use celer_gpu_kernels::{
    Address, Build, Builder, DeviceStep, Hardware, KernelSource, KernelStruct, KernelValue, Launch, Launcher,
    RowsArg, SourceFile, StepShape, Tensor, WARP_SIZE, kernel_file, kernel_struct, provide,
};
