//! The embedding lookup.

use anyhow::Result;
use celer_core::{Call, Query, Support, ops};

use super::{MIN_THREADS, PORTABLE};
use crate::buffer::CHOSEN_TOKENS;
use crate::matrix::OCTET_COLS;
use crate::{Builder, Shader, kernels, provide};

provide!(ops::EMBED, PORTABLE, embed, 0, supports);

fn supports(query: &Query) -> Support {
    let table = query.node.expect(ops::EMBED)?.table;
    celer_gpu_runtime::supports_format(query.module.weight(table)?)
}

fn embed(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::EMBED)?;
    let y = call.outputs[0];
    let table = builder.matrix(op.table, 1)?;
    let shader = table
        .bind(Shader::new(kernels::EMBED, MIN_THREADS))
        .step_table()
        .f32_arg("scale", op.scale)
        .buffer("chosen_tokens", "u32", CHOSEN_TOKENS)
        .value("y", &y);
    builder.dispatch(shader, move |step| [step.rows, y.width.div_ceil(OCTET_COLS * MIN_THREADS), 1])
}
