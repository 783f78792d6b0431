//! RMS norm, alone and with the ops that join a branch to the residual stream.

use anyhow::Result;
use celer_core::ops::{self, RmsNorm};
use celer_core::{Call, FusionRule, Op, Rewrite, Site, inventory};

use super::provide;
use crate::{Builder, KernelSource, Launcher, NormArg, Tensor, kernel_file};

/// `[residual, branch]`, then the shares if there are experts: gives `[sum]`, and its norm if there is one.
const JOIN: Op<Join> = Op {
    name: "join",
    shapes: |join, shapes| {
        let sum = (ops::ADD.shapes)(&join.factor, &[shapes[0], shapes[0]])?;
        let normed = join.norm.map(|norm| (ops::RMS_NORM.shapes)(&norm, &sum)).transpose()?;
        Ok([sum, normed.unwrap_or_default()].concat())
    },
};

/// The stages of norm.cu, in the order that they run.
#[derive(Clone, Copy, Debug, Default)]
struct Join {
    branch_norm: Option<RmsNorm>,
    factor: f32,
    norm: Option<RmsNorm>,
}

provide!(JOIN, |builder, call| build(builder, call, *call.node.expect(JOIN)?));

provide!(ops::RMS_NORM, |builder, call| {
    build(builder, call, Join { norm: Some(*call.node.expect(ops::RMS_NORM)?), ..Join::default() })
});

provide!(ops::FUSED_ADD_RMS_NORM, |builder, call| {
    let op = call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    build(builder, call, Join { factor: op.factor, norm: Some(op.norm), ..Join::default() })
});

inventory::submit!(FusionRule { name: JOIN.name, priority: 5, switch: None, propose });

/// An `add` of a sum over experts or of a norm, and the norm that follows it.
fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let found = (|| {
        let add = site.node();
        let mut join = Join { factor: *add.attrs(ops::ADD)?, ..Join::default() };
        let whole_row = |norm: &&RmsNorm| norm.gain.rows == site.graph.shape(add.inputs[0]).width;
        let (branch_at, branch) = site.sole_producer(add.inputs[1])?;
        if branch.attrs(ops::EXPERT_SUM).is_none() {
            join.branch_norm = Some(*branch.attrs(ops::RMS_NORM).filter(whole_row)?);
        }
        let (mut absorbed, mut outputs) = (vec![branch_at], add.outputs.clone());
        let mut readers = site.readers(add.outputs[0]).iter().filter_map(|&at| Some((at, site.node_at(at)?)));
        if let Some((at, node)) =
            readers.find(|(_, node)| node.attrs(ops::RMS_NORM).filter(whole_row).is_some())
        {
            join.norm = node.attrs(ops::RMS_NORM).copied();
            absorbed.push(at);
            outputs.push(node.outputs[0]);
        }
        Some(([&add.inputs[..1], &branch.inputs].concat(), join, outputs, absorbed))
    })();
    let Some((inputs, join, outputs, absorbed)) = found else { return Ok(None) };
    let fused = site.replacement(JOIN, &inputs, join, &outputs)?;
    Ok(site.rewrite(vec![fused], absorbed))
}

impl NormArg {
    pub(super) fn new(builder: &mut Builder, norm: Option<RmsNorm>) -> Result<Self> {
        Ok(Self { gain: builder.gain(norm)?, eps: norm.map_or(0.0, |norm| norm.eps) })
    }
}

fn build(builder: &mut Builder, call: &Call, join: Join) -> Result<Launcher> {
    let add = call.inputs.len() > 1;
    let ([mut residual, mut x, shares], [mut sum, mut y]) =
        (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    if !add {
        (x, y, residual, sum) = (residual, sum, Tensor::NONE, Tensor::NONE);
    }
    let len = join.norm.map_or(sum.width, |norm| norm.gain.rows);
    let runs = if add { 1 } else { x.width / len };
    // The order of the sum follows from the thread count, so that must depend on the length alone.
    let threads = len.div_ceil(4).next_multiple_of(64).min(256);
    let kernel = KernelSource::new(kernel_file!("norm.cu"), "rms_norm")
        .define("X", x.dtype)
        .define("R", residual.dtype)
        .define("Y", builder.abilities().activation)
        .define("EACH", len.div_ceil(threads))
        .define("EXPERTS", shares.width)
        .define("NORM_BRANCH", join.branch_norm.is_some())
        .define("ADD", add)
        .define("NORM", join.norm.is_some());
    let (branch_norm, norm) = (NormArg::new(builder, join.branch_norm)?, NormArg::new(builder, join.norm)?);
    Ok(Box::new(move |step, out| {
        let launch = kernel
            .launch([step.count(x.rows), runs, 1], threads)
            .inlinable()
            .arg(x)
            .arg(shares)
            .arg(branch_norm);
        out.push(launch.arg(residual).arg(join.factor).arg(sum).arg(norm).arg(y).int(len));
    }))
}
