//! Greedy sampling on the device. The host makes every other kind of draw.

use anyhow::Result;
use celer_core::{Rows, View};

use super::THREADS;
use crate::buffer::{CHOSEN_TOKENS, WORD_BYTES};
use crate::{Builder, Shader, kernels};

/// The tokens that a thread takes in the first dispatch.
const THREAD_TOKENS: usize = 8;
/// A `Candidate` of argmax.wgsl is a sort key and a token.
const CANDIDATE_BYTES: usize = 2 * WORD_BYTES;

/// Adds the dispatches that choose each output's token.
pub(crate) fn add_greedy_sampler(builder: &mut Builder, logits: &View) -> Result<()> {
    let chunks = logits.width.div_ceil(THREAD_TOKENS * THREADS);
    let winners =
        builder.workspace("chunk_winners", CANDIDATE_BYTES * chunks * builder.max_rows(Rows::Outputs))?;
    let shader = Shader::new(kernels::ARGMAX, THREADS)
        .step_table()
        .constant("THREAD_TOKENS", THREAD_TOKENS)
        .value("logits", logits)
        .buffer("chunk_winners", "Candidate", winners)
        .buffer("chosen_tokens", "u32", CHOSEN_TOKENS);
    builder.dispatch(shader.clone().define("IS_FINAL", false), move |step| [step.rows, chunks, 1])?;
    builder.dispatch(shader.define("IS_FINAL", true), |step| [step.rows, 1, 1])
}
