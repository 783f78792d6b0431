//! The two dispatches that draw a step's tokens on the device. draw.wgsl describes the method.

use anyhow::Result;
use celer_core::{Rows, View};
use celer_gpu_runtime::draws::{Adjustment, Draw, DrawLogprobs};
use celer_gpu_runtime::layout::KernelStruct;

use super::THREADS;
use crate::buffer::{CHOSEN_TOKENS, LOGPROBS, WORD_BYTES};
use crate::{Builder, Shader, kernels};

/// The tokens that a subgroup reads at a time, and that are skipped or read together.
const GROUP_TOKENS: usize = 256;
/// The groups that one workgroup summarizes.
const WORKGROUP_GROUPS: usize = 8;
/// A `Group` of draw.wgsl has three candidates of two words, two masses, and three words about its adjustments.
const GROUP_BYTES: usize = 11 * WORD_BYTES;

/// Adds the dispatches that choose each output's token.
pub(crate) fn add_sampler(builder: &mut Builder, logits: &View) -> Result<()> {
    let group_count = logits.width.div_ceil(GROUP_TOKENS);
    let groups = builder.workspace("groups", GROUP_BYTES * group_count * builder.max_rows(Rows::Outputs))?;
    let shader = |kernel| {
        Shader::new(kernel, THREADS)
            .step_table()
            .declare_offsets("DRAW", Draw::LAYOUT)
            .declare_offsets("ADJUSTMENT", Adjustment::LAYOUT)
            .constant("GROUP_TOKENS", GROUP_TOKENS)
            .value("logits", logits)
            .buffer("groups", "Group", groups)
            .buffer("chosen_tokens", "u32", CHOSEN_TOKENS)
    };
    let summarize = shader(kernels::SUMMARIZE).constant("WORKGROUP_GROUPS", WORKGROUP_GROUPS);
    builder.dispatch(summarize, move |step| [step.rows, group_count.div_ceil(WORKGROUP_GROUPS), 1])?;
    let sample = shader(kernels::SAMPLE)
        .declare_offsets("LOGPROBS", DrawLogprobs::LAYOUT)
        .buffer("logprobs", "u32", LOGPROBS);
    builder.dispatch(sample, |step| [step.rows, 1, 1])
}
