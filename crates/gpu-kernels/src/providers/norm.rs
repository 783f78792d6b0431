//! RMS norm, alone and after a residual sum.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, RmsNorm};

use crate::launch::block_threads;
use crate::provider::NAME;
use crate::{
    Builder, KernelSource, Launcher, NormArg, RowsArg, SourceFile, Tensor, kernel_file, kernel_struct,
    provide,
};

provide!(ops::RMS_NORM, NAME, rms_norm);
provide!(ops::GROUP_RMS_NORM, NAME, group_rms_norm);
provide!(ops::FUSED_ADD_RMS_NORM, NAME, fused_add_rms_norm);

kernel_struct! {
    struct RmsNormArgs {
        x: RowsArg as "Rows<X>",
        /// For `ADD`: `sum` is `residual + factor * x`.
        residual: RowsArg as "Rows<R>",
        factor: f32,
        sum: RowsArg as "Rows<float>",
        norm: NormArg,
        y: RowsArg as "Rows<Y>",
    }
}

fn rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    build(builder, call, *call.node.expect(ops::RMS_NORM)?, 1, None)
}

fn group_rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::GROUP_RMS_NORM)?;
    build(builder, call, op.norm, op.groups, None)
}

fn fused_add_rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    build(builder, call, op.norm, 1, Some(op.factor))
}

/// A kernel that includes norm.cuh, and its number of threads.
pub(super) fn run_kernel(
    builder: &Builder,
    call: &Call,
    file: SourceFile,
    entry: &'static str,
    len: usize,
) -> (KernelSource, usize) {
    /// A thread holds this many elements, unless the block is as large as it can be.
    const THREAD_ELEMENTS: usize = 4;

    // The order of the sum follows from the thread count, so that must depend on the length alone.
    let threads = block_threads(len.div_ceil(THREAD_ELEMENTS));
    let kernel = KernelSource::new(file, entry).define("LEN", len).define("THREADS", threads);
    let mut wide_values = call.inputs.iter().chain(&call.outputs).map(|value| builder.tensor(value));
    let is_aligned = wide_values.all(|tensor| tensor.width < len || tensor.is_aligned());
    (kernel.define("ALIGNED", is_aligned).define("Y", builder.abilities().activation), threads)
}

/// With a `factor`, the second input is scaled and added to the first, and that sum is the first output.
fn build(
    builder: &mut Builder,
    call: &Call,
    norm: RmsNorm,
    groups: usize,
    factor: Option<f32>,
) -> Result<Launcher> {
    let ([first, second], [result, normed]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let [residual, x, sum, y] = match factor {
        Some(_) => [first, second, result, normed],
        None => [Tensor::NONE, first, Tensor::NONE, result],
    };
    let len = norm.gain.rows / groups;
    let (kernel, threads) = run_kernel(builder, call, kernel_file!("norm.cu"), "rms_norm", len);
    let kernel = kernel
        .define("X", x.dtype)
        .define("R", residual.dtype)
        .define("ADD", factor.is_some())
        .define("GROUPED", groups > 1);
    let args = RmsNormArgs {
        x: x.arg(),
        residual: residual.arg(),
        factor: factor.unwrap_or(0.0),
        sum: sum.arg(),
        norm: builder.norm(Some(norm))?,
        y: y.arg(),
    };
    let results = call.outputs.len();
    Ok(Box::new(move |step, out| {
        let rows = step.count(x.rows);
        let launch = kernel.launch([rows, x.width / len, 1], threads).inlinable().args(args);
        out.push(launch.forwards_one_of(results, y, rows));
    }))
}
