//! RMS norm: alone, after a residual sum, and before a gate.

use anyhow::Result;
use celer_core::ops::{self, Activation, RmsNorm};
use celer_core::{Call, FusionRule, Op, Rewrite, Site, inventory};
use celer_gpu_runtime::Gate;

use crate::launch::block_threads;
use crate::provider::NAME;
use crate::{
    Builder, KernelSource, Launcher, NormArg, RowsArg, Tensor, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::RMS_NORM, NAME, rms_norm);
provide!(ops::GROUP_RMS_NORM, NAME, group_rms_norm);
provide!(ops::FUSED_ADD_RMS_NORM, NAME, fused_add_rms_norm);
provide!(GATED_NORM, NAME, gated_norm);

inventory::submit!(FusionRule { name: GATED_NORM.name, priority: 12, switch: None, propose });

/// `[gate, x]`: `activation(gate) * rms_norm(x)`, as after the gated delta rule.
const GATED_NORM: Op<(RmsNorm, Activation)> =
    Op { name: "gated_norm", shapes: |(norm, _), inputs| (ops::RMS_NORM.shapes)(norm, &inputs[1..]) };

kernel_struct! {
    struct RmsNormArgs {
        x: RowsArg as "Rows<X>",
        /// For `ADD`: `sum` is `residual + factor * x`.
        residual: RowsArg as "Rows<R>",
        factor: f32,
        sum: RowsArg as "Rows<float>",
        norm: NormArg,
        /// For `GATE`.
        gates: RowsArg as "Rows<G>",
        alpha: f32,
        limit: f32,
        y: RowsArg as "Rows<Y>",
    }
}

/// What norm.cu is to do.
struct NormParts {
    x: Tensor,
    norm: RmsNorm,
    groups: usize,
    /// The residual that `x` is added to, the factor of `x`, and their sum.
    add: Option<(Tensor, f32, Tensor)>,
    gate: Option<(Tensor, Activation)>,
    y: Tensor,
}

impl NormParts {
    /// The norm alone, from the call's last input to its last output.
    fn plain(builder: &Builder, call: &Call, norm: RmsNorm) -> Self {
        let last = |views: &[_]| views.last().map_or(Tensor::NONE, |view| builder.tensor(view));
        Self { x: last(&call.inputs), norm, groups: 1, add: None, gate: None, y: last(&call.outputs) }
    }
}

fn rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    build(builder, call, NormParts::plain(builder, call, *call.node.expect(ops::RMS_NORM)?))
}

fn group_rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::GROUP_RMS_NORM)?;
    build(builder, call, NormParts { groups: op.groups, ..NormParts::plain(builder, call, op.norm) })
}

fn fused_add_rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    let ([residual], [sum]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let add = Some((residual, op.factor, sum));
    build(builder, call, NormParts { add, ..NormParts::plain(builder, call, op.norm) })
}

fn gated_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let &(norm, activation) = call.node.expect(GATED_NORM)?;
    let [gates] = builder.tensors(&call.inputs);
    build(
        builder,
        call,
        NormParts { gate: Some((gates, activation)), ..NormParts::plain(builder, call, norm) },
    )
}

/// A kernel that includes norm.cuh.
pub(super) struct RunKernel {
    pub(super) source: KernelSource,
    pub(super) threads: usize,
    blocks_per_row: usize,
}

impl RunKernel {
    /// Each row has this many runs of `len` elements.
    pub(super) fn new(builder: &Builder, call: &Call, source: KernelSource, len: usize, runs: usize) -> Self {
        /// A thread holds this many elements, unless the block is as large as it can be.
        const THREAD_ELEMENTS: usize = 4;

        // The order of the sum must depend on the length alone. A run that fits one warp sums alike in either.
        let wanted = len.div_ceil(THREAD_ELEMENTS);
        let run_threads = if wanted <= WARP_SIZE && runs > 1 { WARP_SIZE } else { block_threads(wanted) };
        let threads = if run_threads == WARP_SIZE { block_threads(runs * WARP_SIZE) } else { run_threads };
        let mut tensors = call.inputs.iter().chain(&call.outputs).map(|view| builder.tensor(view));
        let source = source
            .define("LEN", len)
            .define("THREADS", threads)
            .define("RUN_THREADS", run_threads)
            .define("ALIGNED", tensors.all(|tensor| tensor.width < len || tensor.is_aligned()))
            .define("Y", builder.abilities().activation);
        Self { source, threads, blocks_per_row: runs.div_ceil(threads / run_threads) }
    }
}

fn build(builder: &mut Builder, call: &Call, parts: NormParts) -> Result<Launcher> {
    let NormParts { x, norm, groups, add, gate, y } = parts;
    let (residual, factor, sum) = add.unwrap_or((Tensor::NONE, 0.0, Tensor::NONE));
    let (gates, activation) = gate.unzip();
    let (gates, gate) = (gates.unwrap_or(Tensor::NONE), Gate::new(activation));
    let source = KernelSource::new(kernel_file!("norm.cu"), "rms_norm")
        .define("X", x.dtype)
        .define("R", residual.dtype)
        .define("G", gates.dtype)
        .define("ADD", add.is_some())
        .define("GATE", gate.name)
        .define("GROUPED", groups > 1);
    let len = norm.gain.rows / groups;
    let kernel = RunKernel::new(builder, call, source, len, x.width / len);
    let args = RmsNormArgs {
        x: x.arg(),
        residual: residual.arg(),
        factor,
        sum: sum.arg(),
        norm: builder.norm(Some(norm))?,
        gates: gates.arg(),
        alpha: gate.alpha,
        limit: gate.limit,
        y: y.arg(),
    };
    let results = call.outputs.len();
    Ok(Box::new(move |step, out| {
        let rows = step.count(x.rows);
        let launch = kernel.source.launch([rows, kernel.blocks_per_row, 1], kernel.threads).inlinable();
        out.push(launch.args(args).forwards_one_of(results, y, rows));
    }))
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let gating = site.node().clone();
    let Some(&activation) = gating.attrs(ops::GATED) else { return Ok(None) };
    let (gate, normed) = (gating.inputs[0], gating.inputs[1]);
    let Some((position, source)) = site.sole_producer(normed) else { return Ok(None) };
    let Some(&norm) = source.attrs(ops::RMS_NORM) else { return Ok(None) };
    if gate == normed || site.module.shape(gate).width != site.module.shape(normed).width {
        return Ok(None);
    }
    let inputs = [gate, source.inputs[0]];
    let fused = site.replacement(GATED_NORM, &inputs, (norm, activation), &gating.outputs)?;
    Ok(site.rewrite(vec![fused], [position]))
}
