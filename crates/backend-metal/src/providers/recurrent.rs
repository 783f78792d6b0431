//! Ops that carry a state from token to token.

use anyhow::Result;
use celer_core::{Call, DType, Query, RecurrentId, Support, ops, require};
use celer_gpu_runtime::SHORT_SPAN;

use super::{MIN_THREADS, PORTABLE};
use crate::shader::{Access, Element};
use crate::{Builder, Shader, Source, kernels, provide};

provide!(ops::CAUSAL_CONV, PORTABLE, causal_conv);
provide!(ops::DELTA_RULE, PORTABLE, delta_rule);
provide!(ops::DELTA_RULE, "wgsl-chunked", chunked_delta_rule, 10, supports_chunks);
provide!(ops::SELECTIVE_SCAN, PORTABLE, selective_scan);

/// A span's tokens are taken in order, so small workgroups are the way to spread it over more of the GPU.
const THREADS: usize = MIN_THREADS;
/// The lanes that share a column of the state in delta_rule.wgsl and selective_scan.wgsl.
const COLUMN_LANES: usize = 4;
/// In chunked_delta_rule.wgsl, the tokens in a chunk, and a thread for each pair of its queries and keys.
const CHUNK_TOKENS: usize = 8;
const CHUNK_THREADS: usize = (2 * CHUNK_TOKENS).pow(2);

pub(super) fn shader_with_state(builder: &Builder, kernel: Source, state: RecurrentId) -> Result<Shader> {
    with_state(builder, Shader::new(kernel, THREADS), state)
}

fn with_state(builder: &Builder, shader: Shader, state: RecurrentId) -> Result<Shader> {
    let slots = builder.state_slots(state)?;
    Ok(shader.step_table().sliced("state", slots, Element::Scalar(DType::F32), Access::ReadWrite))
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
    add_sequential_delta_rule(builder, call, usize::MAX)
}

fn supports_chunks(query: &Query) -> Support {
    let key_dim = query.node.expect(ops::DELTA_RULE)?.key_dim;
    require(key_dim.is_multiple_of(4 * COLUMN_LANES) && key_dim <= 256, "the key size is not 16, 32, ... 256")
}

fn chunked_delta_rule(builder: &mut Builder, call: &Call) -> Result<()> {
    // A chunk rounds in its own way, so the results depend on where a step cuts a prompt.
    if builder.plan.deterministic {
        return delta_rule(builder, call);
    }
    add_sequential_delta_rule(builder, call, SHORT_SPAN)?;
    let op = call.node.expect(ops::DELTA_RULE)?;
    let shader = delta_rule_shader(builder, call, kernels::CHUNKED_DELTA_RULE, CHUNK_THREADS)?
        .constant("CHUNK_TOKENS", CHUNK_TOKENS)
        .constant("KEY_VECS", op.key_dim / 4)
        .constant("LANE_VECS", op.key_dim / 4 / COLUMN_LANES);
    let (heads, workgroups_per_head) = (op.a_log.rows, (COLUMN_LANES * op.value_dim).div_ceil(CHUNK_THREADS));
    builder.dispatch(shader, move |step| [workgroups_per_head, heads, step.shape.runs])
}

/// Takes the spans of up to `longest_span` rows one token after another.
fn add_sequential_delta_rule(builder: &mut Builder, call: &Call, longest_span: usize) -> Result<()> {
    let op = call.node.expect(ops::DELTA_RULE)?;
    let shader = delta_rule_shader(builder, call, kernels::DELTA_RULE, THREADS)?
        .constant("LANE_ELEMENTS", op.key_dim.div_ceil(COLUMN_LANES))
        .u32_arg("longest_span", longest_span);
    let (heads, workgroups_per_head) = (op.a_log.rows, (COLUMN_LANES * op.value_dim).div_ceil(THREADS));
    builder.dispatch(shader, move |step| {
        let has_work = longest_span > SHORT_SPAN || step.shape.short_rows > 0;
        [if has_work { step.rows } else { 0 }, heads, workgroups_per_head]
    })
}

fn delta_rule_shader(builder: &mut Builder, call: &Call, kernel: Source, threads: usize) -> Result<Shader> {
    let op = call.node.expect(ops::DELTA_RULE)?;
    Ok(with_state(builder, Shader::new(kernel, threads), op.state)?
        .constant("KEY_DIM", op.key_dim)
        .constant("VALUE_DIM", op.value_dim)
        .table("a_log", builder.weight_table(op.a_log)?)
        .table("dt_bias", builder.weight_table(op.dt_bias)?)
        .value("q", &call.inputs[0])
        .value("k", &call.inputs[1])
        .value("v", &call.inputs[2])
        .value("a", &call.inputs[3])
        .value("b", &call.inputs[4])
        .value("y", &call.outputs[0]))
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
