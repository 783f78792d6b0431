//! Sparse attention, with its indexer and the pooling of its keys.

use anyhow::Result;
use celer_core::ops::{self, GroupKeys};
use celer_core::{Call, Query, Support, require};

use super::attention::with_cache;
use super::recurrent::shader_with_state;
use super::{MIN_THREADS, PORTABLE, THREADS};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::POOL_GROUPS, PORTABLE, pool_groups);
provide!(ops::INDEXER, PORTABLE, indexer, 0, supports_indexer);
provide!(ops::SPARSE_ATTENTION, PORTABLE, sparse_attention);

fn supports_indexer(query: &Query) -> Support {
    require(
        query.node.expect(ops::INDEXER)?.top_k <= 2048,
        "more than 2,048 candidates don't fit workgroup memory",
    )
}

fn pool_groups(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::POOL_GROUPS)?;
    let y = call.outputs[0];
    let shader = shader_with_state(builder, kernels::POOL_GROUPS, op.state)?
        .define("OVERLAPS", op.overlaps)
        .u32_arg("period", op.period)
        .table("gate_bias", builder.weight_table(op.gate_bias)?)
        .value("values", &call.inputs[0])
        .value("gates", call.inputs.get(1))
        .value("y", &y);
    builder.dispatch(shader, move |step| [step.rows, y.width.div_ceil(MIN_THREADS), 1])
}

fn indexer(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::INDEXER)?;
    let shader = with_cache(builder, Shader::new(kernels::INDEXER, THREADS), op.cache)?
        .constant("TOP_K", op.top_k)
        .u32_arg("period", op.period)
        .value("q", &call.inputs[0])
        .value("head_weights", call.inputs.get(1))
        .indices("chosen", &call.outputs[0]);
    builder.dispatch(shader, |step| [step.rows, 1, 1])
}

fn sparse_attention(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::SPARSE_ATTENTION)?;
    let ops::Attention { cache, scale, cap, sinks, .. } = op.attention;
    let heads = call.inputs[0].width / cache.layout.key_dim;
    let shader = with_cache(builder, Shader::new(kernels::SPARSE_ATTENTION, MIN_THREADS), cache)?
        .define("POOLED", op.keys != GroupKeys::Tokens)
        .constant("KV_HEADS", cache.layout.heads)
        .u32_arg("period", op.period)
        .u32_arg("latest", if let GroupKeys::Pooled { window } = op.keys { window } else { 0 })
        .f32_arg("scale", scale)
        .f32_arg("cap", cap.unwrap_or(0.0))
        .table("sinks", builder.weight_table(sinks)?)
        .value("q", &call.inputs[0])
        .indices("chosen", call.inputs.get(1))
        .value("y", &call.outputs[0]);
    builder.dispatch(shader, move |step| [step.rows, heads, 1])
}
