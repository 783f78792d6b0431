//! Logits for a shortlist of the vocabulary.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, UNLISTED_LOGIT};

use super::NAME;
use crate::{Kernel, Loader, provide};

provide!(ops::EXPAND_LOGITS, NAME, expand_logits);
provide!(ops::TOP_CLUSTERS, NAME, top_clusters);

fn expand_logits(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let sources = call.node.expect(ops::EXPAND_LOGITS)?.sources(loader.module)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let logits = inputs[0].row(row);
            for (out, &source) in out.iter_mut().zip(&sources) {
                *out = if source < 0.0 { UNLISTED_LOGIT } else { logits[source as usize] };
            }
        });
    }))
}

fn top_clusters(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::TOP_CLUSTERS)?;
    let tokens = op.checked_tokens(loader.module)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let (logits, scores) = (inputs[0].row(row), inputs[1].row(row));
            let mut clusters = Vec::from_iter(tokens.chunks(tokens.len() / scores.len()).zip(scores));
            // Adding zero makes the two zeros tie.
            clusters.sort_by(|(_, a), (_, b)| (*b + 0.0).total_cmp(&(*a + 0.0)));
            out.fill(UNLISTED_LOGIT);
            for &token in clusters.iter().take(op.top_k).flat_map(|&(tokens, _)| tokens) {
                out[token as usize] = logits[token as usize];
            }
        });
    }))
}
