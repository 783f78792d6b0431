//! Ops that carry a state from token to token.

use anyhow::Result;
use celer_core::{Call, DType, RecurrentId, ops};

use super::{MIN_THREADS, PORTABLE};
use crate::shader::{Access, Element};
use crate::{Builder, Shader, Source, kernels, provide};

provide!(ops::CAUSAL_CONV, PORTABLE, causal_conv);
provide!(ops::DELTA_RULE, PORTABLE, delta_rule);
provide!(ops::SELECTIVE_SCAN, PORTABLE, selective_scan);

/// A span's tokens are taken in order, so small workgroups are the way to spread it over more of the GPU.
const THREADS: usize = MIN_THREADS;
/// The lanes that share a column of the state in delta_rule.wgsl and selective_scan.wgsl.
const COLUMN_LANES: usize = 4;

pub(super) fn shader_with_state(builder: &Builder, kernel: Source, state: RecurrentId) -> Result<Shader> {
    let slots = builder.state_slots(state)?;
    let shader = Shader::new(kernel, THREADS).step_table();
    Ok(shader.sliced("state", slots, Element::Scalar(DType::F32), Access::ReadWrite))
}

fn causal_conv(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::CAUSAL_CONV)?;
    let x = call.inputs[0];
    let taps = op.undilated_taps(&builder.plan.module)?;
    let shader = shader_with_state(builder, kernels::CAUSAL_CONV, op.state)?
        .constant("TAPS", op.reach())
        .constant("HISTORY", op.reach() - 1)
        .define("SILU", op.silu)
        .table("taps", builder.table(&taps))
        .table("bias", builder.weight_table(op.bias)?)
        .value("x", &x)
        .value("y", &call.outputs[0]);
    builder.dispatch(shader, move |step| [step.rows, x.width.div_ceil(THREADS), 1])
}

fn delta_rule(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::DELTA_RULE)?;
    let shader = shader_with_state(builder, kernels::DELTA_RULE, op.state)?
        .constant("KEY_DIM", op.key_dim)
        .constant("VALUE_DIM", op.value_dim)
        .constant("LANE_ELEMENTS", op.key_dim.div_ceil(COLUMN_LANES))
        .table("a_log", builder.weight_table(op.a_log)?)
        .table("dt_bias", builder.weight_table(op.dt_bias)?)
        .value("q", &call.inputs[0])
        .value("k", &call.inputs[1])
        .value("v", &call.inputs[2])
        .value("a", &call.inputs[3])
        .value("b", &call.inputs[4])
        .value("y", &call.outputs[0]);
    let heads = op.a_log.rows;
    let workgroups_per_head = (COLUMN_LANES * op.value_dim).div_ceil(THREADS);
    builder.dispatch(shader, move |step| [step.rows, heads, workgroups_per_head])
}

fn selective_scan(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::SELECTIVE_SCAN)?;
    let shader = shader_with_state(builder, kernels::SELECTIVE_SCAN, op.state)?
        .constant("HEAD_DIM", op.head_dim)
        .constant("STATE_DIM", op.state_dim)
        .constant("LANE_ELEMENTS", op.state_dim.div_ceil(COLUMN_LANES))
        .f32_arg("min_step", op.min_step)
        .f32_arg("max_step", op.max_step)
        .table("a_log", builder.weight_table(op.a_log)?)
        .table("dt_bias", builder.weight_table(op.dt_bias)?)
        .table("skip", builder.weight_table(op.skip)?)
        .value("x", &call.inputs[0])
        .value("b", &call.inputs[1])
        .value("c", &call.inputs[2])
        .value("dt", &call.inputs[3])
        .value("z", &call.inputs[4])
        .value("y", &call.outputs[0]);
    let heads = op.a_log.rows;
    let workgroups_per_head = (COLUMN_LANES * op.head_dim).div_ceil(THREADS);
    builder.dispatch(shader, move |step| [step.rows, heads, workgroups_per_head])
}
