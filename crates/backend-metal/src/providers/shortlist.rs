//! Logits for a shortlist of the vocabulary.

use anyhow::Result;
use celer_core::{Call, ops};

use super::{PORTABLE, THREADS};
use crate::{Builder, Shader, Source, kernels, provide};

provide!(ops::EXPAND_LOGITS, PORTABLE, expand_logits);
provide!(ops::TOP_CLUSTERS, PORTABLE, top_clusters);

fn shader(kernel: Source, call: &Call) -> Shader {
    Shader::new(kernel, THREADS)
        .f32_arg("unlisted", ops::UNLISTED_LOGIT)
        .value("logits", &call.inputs[0])
        .value("y", &call.outputs[0])
}

fn expand_logits(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = *call.node.expect(ops::EXPAND_LOGITS)?;
    let sources = op.sources(&builder.plan.module)?;
    let shader = shader(kernels::EXPAND_LOGITS, call).table("sources", builder.table(&sources));
    builder.dispatch(shader, move |step| [step.rows, op.vocab.div_ceil(THREADS), 1])
}

fn top_clusters(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::TOP_CLUSTERS)?;
    let (tokens, scores) = (op.checked_tokens(&builder.plan.module)?, call.inputs[1]);
    let shader = shader(kernels::TOP_CLUSTERS, call)
        .u32_arg("top_k", op.top_k)
        .table("tokens", builder.table(&tokens))
        .value("scores", &scores);
    builder.dispatch(shader, move |step| [step.rows, scores.width, 1])
}
