//! Bidirectional attention, and pooling.

use anyhow::Result;
use celer_core::ops::{self, Reduction};
use celer_core::{Call, Query, Support, require};
use celer_gpu_runtime::QUERY_RUN;

use super::{MIN_THREADS, PORTABLE};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::BIDIRECTIONAL_ATTENTION, PORTABLE, bidirectional_attention, 0, supports);
provide!(ops::POOL, PORTABLE, pool);

const QUERY_LANES: usize = 4;
const BLOCK_QUERIES: usize = 32;
/// A tile of keys and one of values then take half of the workgroup memory that every device has.
const TILE_ELEMENTS: usize = 1024;
const MAX_HEAD_DIM: usize = 512;

fn supports(query: &Query) -> Support {
    let head_dim = query.node.expect(ops::BIDIRECTIONAL_ATTENTION)?.head_dim;
    require(head_dim <= MAX_HEAD_DIM, "a head of more than 512 values doesn't fit four lanes")
}

fn bidirectional_attention(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::BIDIRECTIONAL_ATTENTION)?;
    let heads = call.inputs[0].width / op.head_dim;
    let biases = op.bias.as_ref().map(|bias| bias.by_distance(&builder.plan.module)).transpose()?;
    let shader = Shader::new(kernels::BIDIRECTIONAL_ATTENTION, BLOCK_QUERIES * QUERY_LANES)
        .step_table()
        .constant("HEAD_DIM", op.head_dim)
        .constant("TILE_KEYS", TILE_ELEMENTS / op.head_dim.next_multiple_of(4 * QUERY_LANES))
        .constant("QUERY_LANES", QUERY_LANES)
        .f32_arg("scale", op.scale)
        .u32_arg("radius", op.radius.unwrap_or(usize::MAX))
        .u32_arg("bias_reach", op.bias.as_ref().map_or(0, |bias| bias.reach()))
        .table("bias", biases.map(|biases| builder.table(&biases)))
        .value("q", &call.inputs[0])
        .value("k", &call.inputs[1])
        .value("v", &call.inputs[2])
        .value("y", &call.outputs[0]);
    builder.dispatch(shader.clone().define("SHORT_SPANS", true), move |step| {
        [step.shape.short_rows, heads, 1]
    })?;
    builder.dispatch(shader.define("SHORT_SPANS", false), move |step| {
        [step.shape.runs, heads, QUERY_RUN / BLOCK_QUERIES]
    })
}

fn pool(builder: &mut Builder, call: &Call) -> Result<()> {
    let y = call.outputs[0];
    let shader = Shader::new(kernels::POOL, MIN_THREADS)
        .step_table()
        .define("IS_MAX", *call.node.expect(ops::POOL)? == Reduction::Max)
        .value("x", &call.inputs[0])
        .value("shares", &call.inputs[1])
        .value("y", &y);
    builder.dispatch(shader, move |step| [step.rows, y.width.div_ceil(MIN_THREADS), 1])
}
