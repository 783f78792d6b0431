//! Ops with a thread for each element of the result.

use anyhow::Result;
use celer_core::{Call, ops};
use celer_gpu_runtime::Gate;

use super::{THREADS, provide};
use crate::blueprint::Blueprint;
use crate::kernel::Kernel;

provide!(ops::ADD, build);
provide!(ops::SCALE, build);
provide!(ops::GATED, build);
provide!(ops::CONCAT, build);
provide!(ops::SELECT_ROWS, build);
provide!(ops::EXPERT_SUM, build);

fn build(blueprint: &mut Blueprint, call: &Call) -> Result<()> {
    let (node, y) = (&call.node, call.outputs[0]);
    let scale = node.attrs(ops::SCALE);
    let factor = node.attrs(ops::ADD).copied().or(scale.map(|scale| scale.factor));
    let kernel = Kernel::new("elementwise", THREADS)
        .define("OP", node.op.to_uppercase())
        .gate(Gate::new(node.attrs(ops::GATED).copied()))
        .float("factor", factor.unwrap_or(1.0))
        .float("cap", scale.and_then(|scale| scale.cap).unwrap_or(0.0))
        .int("heads", node.attrs(ops::CONCAT).copied().unwrap_or(1))
        .value("a", call.inputs.first())
        .value("b", call.inputs.get(1))
        .value("y", &y);
    blueprint.dispatch(kernel, move |step| [step.rows, y.width.div_ceil(THREADS), 1])
}
