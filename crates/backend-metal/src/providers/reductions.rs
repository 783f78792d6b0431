//! Ops that sum or rank a whole row: norms, routing and the greedy choice.

use anyhow::Result;
use celer_core::ops::{self, ExpertGroups, RmsNorm, Scoring};
use celer_core::{Call, require};

use super::{THREADS, provide};
use crate::blueprint::{Blueprint, CHOSEN};
use crate::kernel::Kernel;

provide!(ops::RMS_NORM, |blueprint, call| norm(blueprint, call, *call.node.expect(ops::RMS_NORM)?, None));

provide!(ops::FUSED_ADD_RMS_NORM, |blueprint, call| {
    let op = call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    norm(blueprint, call, op.norm, Some(op.factor))
});

provide!(ops::ROUTE, route, |query| {
    let experts = query.graph.shape(query.node.inputs[0]).width;
    require(experts <= 1536, "more than 1,536 experts don't fit workgroup memory")
});

/// With a factor, a sum comes first.
fn norm(blueprint: &mut Blueprint, call: &Call, norm: RmsNorm, factor: Option<f32>) -> Result<()> {
    let (x, len) = (call.inputs[0], norm.gain.rows);
    let gain: Vec<_> =
        blueprint.plan.graph.weight(norm.gain)?.to_f32()?.iter().map(|gain| norm.offset + gain).collect();
    // The order of the sum follows from the thread count, so that must depend on the length alone.
    let threads = len.div_ceil(4).next_power_of_two().clamp(64, THREADS);
    let kernel = Kernel::new("norm", threads)
        .constant("EACH", len.div_ceil(threads))
        .int("len", len)
        .float("eps", norm.eps)
        .float("factor", factor.unwrap_or(0.0))
        .table("gain", blueprint.table(&gain))
        .value("x", &x)
        .value("branch", call.inputs.get(1))
        .value("sum", factor.and(call.outputs.first()))
        .value("y", call.outputs.last());
    blueprint.dispatch(kernel, move |step| [step.rows, x.width / len, 1])
}

fn route(blueprint: &mut Blueprint, call: &Call) -> Result<()> {
    let (route, logits) = (call.node.expect(ops::ROUTE)?, call.inputs[0]);
    let groups = route.groups.unwrap_or(ExpertGroups { count: 1, keep: 1 });
    let kernel = Kernel::new("route", logits.width.next_power_of_two().clamp(64, THREADS))
        .constant("EXPERTS", logits.width)
        .define("SOFTMAX", route.scoring == Scoring::Softmax)
        .define("NORMALIZE", route.normalize)
        .int("groups", groups.count)
        .int("kept_groups", groups.keep)
        .float("scale", route.scale)
        .table("bias", blueprint.vector(route.bias)?)
        .value("logits", &logits)
        .indices("ids", &call.outputs[0])
        .value("shares", &call.outputs[1]);
    blueprint.dispatch(kernel, |step| [step.rows, 1, 1])
}

/// Adds the dispatches that choose each output's token.
pub(crate) fn greedy(blueprint: &mut Blueprint) -> Result<()> {
    const EACH: usize = 8;
    let logits = blueprint.plan.logits;
    let runs = logits.width.div_ceil(EACH * THREADS);
    let kernel = Kernel::new("greedy", THREADS)
        .constant("EACH", EACH)
        .value("logits", &logits)
        .buffer("winners", "vec2u", blueprint.workspace("winners", 8 * runs * blueprint.plan.limits.outputs)?)
        .buffer("chosen", "u32", CHOSEN);
    blueprint.dispatch(kernel.clone().define("LAST", false), move |step| [step.rows, runs, 1])?;
    blueprint.dispatch(kernel.define("LAST", true), |step| [step.rows, 1, 1])
}
