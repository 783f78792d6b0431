//! RMS norm, alone and fused with the ops that join a branch to the residual stream.

use anyhow::Result;
use celer_core::{Call, ops};

use super::join::{JOIN, Stages};
use crate::launch::block_threads;
use crate::provider::NAME;
use crate::{Builder, KernelSource, Launcher, NormArg, RowsArg, Tensor, kernel_file, kernel_struct, provide};

provide!(ops::RMS_NORM, NAME, rms_norm);
provide!(ops::GROUP_RMS_NORM, NAME, group_rms_norm);
provide!(ops::FUSED_ADD_RMS_NORM, NAME, fused_add_rms_norm);
provide!(JOIN, NAME, join);

kernel_struct! {
    struct RmsNormArgs {
        /// The branch. With experts, it is their results side by side.
        x: RowsArg as "Rows<X>",
        shares: RowsArg as "Rows<float>",
        branch_norm: NormArg,
        residual: RowsArg as "Rows<R>",
        factor: f32,
        sum_scale: f32,
        sum: RowsArg as "Rows<float>",
        norm: NormArg,
        y: RowsArg as "Rows<Y>",
    }
}

/// The values that norm.cu reads and writes. Those of a stage that doesn't run are [absent](Tensor::NONE).
struct Operands {
    x: Tensor,
    shares: Tensor,
    residual: Tensor,
    sum: Tensor,
    y: Tensor,
    adds: bool,
    /// How many runs of a row each have their own part of the gain.
    groups: usize,
}

impl Operands {
    fn of_norm(builder: &Builder, call: &Call) -> Self {
        let [x] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        Self { x, shares: Tensor::NONE, residual: Tensor::NONE, sum: Tensor::NONE, y, adds: false, groups: 1 }
    }

    fn of_join(builder: &Builder, call: &Call) -> Self {
        let [residual, x, shares] = builder.tensors(&call.inputs);
        let [sum, y] = builder.tensors(&call.outputs);
        Self { x, shares, residual, sum, y, adds: true, groups: 1 }
    }
}

fn rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let stages = Stages { norm: Some(*call.node.expect(ops::RMS_NORM)?), ..Stages::default() };
    build(builder, stages, Operands::of_norm(builder, call))
}

fn group_rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::GROUP_RMS_NORM)?;
    let stages = Stages { norm: Some(op.norm), ..Stages::default() };
    build(builder, stages, Operands { groups: op.groups, ..Operands::of_norm(builder, call) })
}

fn fused_add_rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    let stages = Stages { factor: op.factor, norm: Some(op.norm), ..Stages::default() };
    build(builder, stages, Operands::of_join(builder, call))
}

fn join(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    build(builder, *call.node.expect(JOIN)?, Operands::of_join(builder, call))
}

fn build(builder: &mut Builder, stages: Stages, operands: Operands) -> Result<Launcher> {
    /// A thread holds this many elements, unless the block is as large as it can be.
    const THREAD_ELEMENTS: usize = 4;

    let Operands { x, shares, residual, sum, y, adds, groups } = operands;
    let len = stages.norm.map_or(sum.width, |norm| norm.gain.rows / groups);
    let runs = if adds { 1 } else { x.width / len };
    // The order of the sum follows from the thread count, so that must depend on the length alone.
    let threads = block_threads(len.div_ceil(THREAD_ELEMENTS));
    let kernel = KernelSource::new(kernel_file!("norm.cu"), "rms_norm")
        .define("X", x.dtype)
        .define("R", residual.dtype)
        .define("Y", builder.abilities().activation)
        .define("LEN", len)
        .define("THREADS", threads)
        .define("GROUPED", groups > 1)
        .define("EXPERTS", shares.width)
        .define("NORM_BRANCH", stages.branch_norm.is_some())
        .define("ADD", adds)
        .define("NORM", stages.norm.is_some());
    let args = RmsNormArgs {
        x: x.arg(),
        shares: shares.arg(),
        branch_norm: builder.norm(stages.branch_norm)?,
        residual: residual.arg(),
        factor: stages.factor,
        sum_scale: stages.sum_scale.map_or(Ok(1.0), |scale| builder.plan.module.scalar(scale))?,
        sum: sum.arg(),
        norm: builder.norm(stages.norm)?,
        y: y.arg(),
    };
    Ok(Box::new(move |step, out| {
        let rows = step.count(x.rows);
        let launch = kernel.launch([rows, runs, 1], threads).inlinable().args(args);
        out.push(if stages.norm.is_some() { launch.forwards(y, rows) } else { launch });
    }))
}
