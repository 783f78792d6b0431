//! The embedding lookup, and the hashes of n-grams.

use anyhow::Result;
use celer_core::ops::{self, NgramHead};
use celer_core::{Call, Query, Support};

use super::recurrent::shader_with_state;
use super::{MIN_THREADS, PORTABLE};
use crate::buffer::CHOSEN_TOKENS;
use crate::matrix::OCTET_COLS;
use crate::{Builder, Shader, kernels, provide};

provide!(ops::EMBED, PORTABLE, embed, 0, supports);
provide!(ops::NGRAM_IDS, PORTABLE, ngram_ids);

fn supports(query: &Query) -> Support {
    let table = query.node.expect(ops::EMBED)?.table;
    celer_gpu_runtime::supports_format(query.module.weight(table)?)
}

fn embed(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::EMBED)?;
    let y = call.outputs[0];
    let table = builder.matrix(op.table, 1)?;
    let width = op.table.cols;
    let shader = with_tokens(table.bind(Shader::new(kernels::EMBED, MIN_THREADS)).step_table())
        .f32_arg("scale", op.scale)
        .u32_arg("table_width", width)
        .indices("ids", call.inputs.first())
        .value("y", &y);
    builder
        .dispatch(shader, move |step| [step.rows, width.div_ceil(OCTET_COLS * MIN_THREADS), y.width / width])
}

/// Gives a kernel that has the step table what tokens.wgsl needs.
pub(super) fn with_tokens(shader: Shader) -> Shader {
    shader.buffer("chosen_tokens", "u32", CHOSEN_TOKENS).include(kernels::TOKENS)
}

fn ngram_ids(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::NGRAM_IDS)?;
    let array = |elements: Vec<String>| format!("array({})", elements.join(", "));
    let halves = |&factor: &u64| format!("vec2u({}u, {}u)", factor as u32, factor >> 32);
    let head =
        |NgramHead { length, size, offset }: &NgramHead| format!("vec3u({length}u, {size}u, {offset}u)");
    let shader = with_tokens(shader_with_state(builder, kernels::NGRAM_IDS, op.state)?)
        .define("MULTIPLIERS", array(op.multipliers.iter().map(halves).collect()))
        .define("HEADS", array(op.heads.iter().map(head).collect()))
        .constant("HISTORY", op.state.len)
        .u32_arg("boundary", op.boundary as usize)
        .indices("ids", &call.outputs[0]);
    builder.dispatch(shader, |step| [step.rows, 1, 1])
}
