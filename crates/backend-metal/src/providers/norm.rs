//! RMSNorm, alone or fused with the residual add before it, and LayerNorm.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, RmsNorm};
use celer_gpu_runtime::whole_gain;

use super::{PORTABLE, workgroup_size};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::RMS_NORM, PORTABLE, rms_norm);
provide!(ops::GROUP_RMS_NORM, PORTABLE, group_rms_norm);
provide!(ops::FUSED_ADD_RMS_NORM, PORTABLE, fused_add_rms_norm);
provide!(ops::LAYER_NORM, PORTABLE, layer_norm);

/// The elements that a thread takes, unless the row is too short or too long for that.
const THREAD_ELEMENTS: usize = 4;

fn rms_norm(builder: &mut Builder, call: &Call) -> Result<()> {
    dispatch(builder, call, *call.node.expect(ops::RMS_NORM)?, 1, None)
}

fn group_rms_norm(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::GROUP_RMS_NORM)?;
    dispatch(builder, call, op.norm, op.groups, None)
}

fn fused_add_rms_norm(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    dispatch(builder, call, op.norm, 1, Some(op.factor))
}

/// With a `branch_factor`, the second input is scaled and added to the first, and that sum is the first output.
fn dispatch(
    builder: &mut Builder,
    call: &Call,
    norm: RmsNorm,
    groups: usize,
    branch_factor: Option<f32>,
) -> Result<()> {
    let x = call.inputs[0];
    let len = norm.gain.rows / groups;
    let residual = if branch_factor.is_some() { call.outputs.first() } else { None };
    let gains = whole_gain(&builder.plan.module, norm)?;
    // The order of the sum follows from the number of threads, so that must depend on the length alone.
    let threads = workgroup_size(len.div_ceil(THREAD_ELEMENTS));
    let shader = Shader::new(kernels::RMS_NORM, threads)
        .constant("THREAD_ELEMENTS", len.div_ceil(threads))
        .define("GROUPED", groups > 1)
        .u32_arg("len", len)
        .f32_arg("eps", norm.eps)
        .f32_arg("branch_factor", branch_factor.unwrap_or(0.0))
        .table("gain", builder.table(&gains))
        .value("x", &x)
        .value("branch", call.inputs.get(1))
        .value("residual", residual)
        .value("y", call.outputs.last());
    builder.dispatch(shader, move |step| [step.rows, x.width / len, 1])
}

fn layer_norm(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::LAYER_NORM)?;
    let shader = Shader::new(kernels::LAYER_NORM, workgroup_size(op.gain.rows.div_ceil(THREAD_ELEMENTS)))
        .f32_arg("eps", op.eps)
        .table("gain", builder.weight_table(op.gain)?)
        .table("bias", builder.weight_table(op.bias)?)
        .value("x", &call.inputs[0])
        .value("y", &call.outputs[0])
        .value("exact_y", call.outputs.get(1));
    builder.dispatch(shader, |step| [step.rows, 1, 1])
}
