//! RMS norm, alone and fused with the ops that join a branch to the residual stream.

use anyhow::Result;
use celer_core::ops::{self, RmsNorm};
use celer_core::{Call, FusionRule, Node, Op, Rewrite, Site, Value, inventory};

use crate::launch::block_threads;
use crate::provider::NAME;
use crate::{Builder, KernelSource, Launcher, NormArg, RowsArg, Tensor, kernel_file, kernel_struct, provide};

provide!(ops::RMS_NORM, NAME, rms_norm);
provide!(ops::FUSED_ADD_RMS_NORM, NAME, fused_add_rms_norm);
provide!(JOIN, NAME, join);

inventory::submit!(FusionRule { name: JOIN.name, priority: 5, switch: None, propose });

/// Adds a branch to the residual stream.
///
/// Its inputs are `[residual, branch]`, and then the experts' shares if the branch is their results. It gives
/// `[sum]`, and then the norm of the sum if it has one.
const JOIN: Op<Stages> = Op {
    name: "join",
    shapes: |stages, inputs| {
        let mut outputs = (ops::ADD.shapes)(&stages.factor, &[inputs[0], inputs[0]])?;
        if let Some(norm) = &stages.norm {
            outputs.extend((ops::RMS_NORM.shapes)(norm, &outputs)?);
        }
        Ok(outputs)
    },
};

/// The stages of norm.cu, in the order that they run.
#[derive(Clone, Copy, Debug, Default)]
struct Stages {
    branch_norm: Option<RmsNorm>,
    /// What the branch is multiplied by before it is added.
    factor: f32,
    norm: Option<RmsNorm>,
}

/// An `add` whose branch is a sum over experts or a norm, with any norm that follows it.
struct FoundJoin {
    stages: Stages,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    /// The positions of the nodes other than the `add`.
    absorbed: Vec<usize>,
}

impl FoundJoin {
    fn find(site: &Site) -> Option<Self> {
        let add = site.node();
        let factor = *add.attrs(ops::ADD)?;
        let residual = add.inputs[0];
        let width = site.module.shape(residual).width;

        let (branch_at, branch) = site.sole_producer(add.inputs[1])?;
        let branch_norm = whole_row_norm(branch, width);
        if branch_norm.is_none() && branch.attrs(ops::EXPERT_SUM).is_none() {
            return None;
        }
        let mut found = Self {
            stages: Stages { branch_norm, factor, norm: None },
            inputs: [&[residual], &branch.inputs[..]].concat(),
            outputs: add.outputs.clone(),
            absorbed: vec![branch_at],
        };

        for &at in site.readers(add.outputs[0]) {
            if let Some(reader) = site.node_at(at)
                && let Some(norm) = whole_row_norm(reader, width)
            {
                found.stages.norm = Some(norm);
                found.outputs.push(reader.outputs[0]);
                found.absorbed.push(at);
                break;
            }
        }
        Some(found)
    }
}

/// The node's norm, if it is one of whole rows rather than of each head.
fn whole_row_norm(node: &Node, width: usize) -> Option<RmsNorm> {
    node.attrs(ops::RMS_NORM).copied().filter(|norm| norm.gain.rows == width)
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(found) = FoundJoin::find(site) else { return Ok(None) };
    let fused = site.replacement(JOIN, &found.inputs, found.stages, &found.outputs)?;
    Ok(site.rewrite(vec![fused], found.absorbed))
}

kernel_struct! {
    struct RmsNormArgs {
        /// The branch. With experts, it is their results side by side.
        x: RowsArg as "Rows<X>",
        shares: RowsArg as "Rows<float>",
        branch_norm: NormArg,
        residual: RowsArg as "Rows<R>",
        factor: f32,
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
}

impl Operands {
    fn of_norm(builder: &Builder, call: &Call) -> Self {
        let [x] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        Self { x, shares: Tensor::NONE, residual: Tensor::NONE, sum: Tensor::NONE, y, adds: false }
    }

    fn of_join(builder: &Builder, call: &Call) -> Self {
        let [residual, x, shares] = builder.tensors(&call.inputs);
        let [sum, y] = builder.tensors(&call.outputs);
        Self { x, shares, residual, sum, y, adds: true }
    }
}

fn rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let stages = Stages { norm: Some(*call.node.expect(ops::RMS_NORM)?), ..Stages::default() };
    build(builder, stages, Operands::of_norm(builder, call))
}

fn fused_add_rms_norm(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    let stages = Stages { branch_norm: None, factor: op.factor, norm: Some(op.norm) };
    build(builder, stages, Operands::of_join(builder, call))
}

fn join(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    build(builder, *call.node.expect(JOIN)?, Operands::of_join(builder, call))
}

fn build(builder: &mut Builder, stages: Stages, operands: Operands) -> Result<Launcher> {
    /// A thread holds this many elements, unless the block is as large as it can be.
    const THREAD_ELEMENTS: usize = 4;

    let Operands { x, shares, residual, sum, y, adds } = operands;
    let len = stages.norm.map_or(sum.width, |norm| norm.gain.rows);
    let runs = if adds { 1 } else { x.width / len };
    // The order of the sum follows from the thread count, so that must depend on the length alone.
    let threads = block_threads(len.div_ceil(THREAD_ELEMENTS));
    let kernel = KernelSource::new(kernel_file!("norm.cu"), "rms_norm")
        .define("X", x.dtype)
        .define("R", residual.dtype)
        .define("Y", builder.abilities().activation)
        .define("LEN", len)
        .define("THREADS", threads)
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
