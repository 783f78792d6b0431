//! How each output's token is drawn, as kernels read it in the [step table](crate::step).

use anyhow::{Result, ensure};
use celer_core::{AdjustedToken, Batch, MAX_ADJUSTED_TOKENS, Penalties, Plan, Sampling};

use crate::kernel_struct;
use crate::layout::KernelValue;

/// The most of the likeliest tokens that a device reports with a draw. OpenAI's API allows no more.
pub const MAX_TOP_LOGPROBS: usize = 20;
/// In a field of a [`Draw`] or an [`Adjustment`], this says that there is no such thing.
pub const ABSENT: i32 = -1;

kernel_struct! {
    /// How one output's token is sampled.
    pub struct Draw {
        temperature: f32,
        /// Zero if it would keep every token.
        top_k: u32,
        top_p: f32,
        min_p: f32,
        /// The low and the high word of the key that the noise is made from.
        key: [u32; 2],
        /// The word of the step table at which the mask of allowed tokens starts.
        mask: i32,
        /// The mask's length, or [`ABSENT`] if every token is allowed.
        mask_words: i32,
        repetition_penalty: f32,
        presence_penalty: f32,
        frequency_penalty: f32,
        /// The word of the step table at which its adjustments start. They are in the order of their tokens.
        adjustments: i32,
        adjustment_count: i32,
        /// The place in the list of chosen tokens that its token goes to.
        place: i32,
        /// The place of a chosen token that is in the reply too, or [`ABSENT`].
        pending: i32,
        /// How many of the likeliest tokens to report, or [`ABSENT`] if no log-probability is wanted.
        top_logprobs: i32,
    }

    /// A token that has a bias, or that has been seen.
    pub struct Adjustment {
        token: i32,
        bias: f32,
        /// How often it is in the reply. That is zero if it is only in the prompt, and [`ABSENT`] if it is in neither.
        count: i32,
    }

    /// The log-probabilities that go with one output's token.
    pub struct DrawLogprobs {
        pub(crate) chosen: f32,
        /// The chosen token's place by likelihood, from one.
        pub(crate) rank: u32,
        /// The likeliest tokens, best first.
        pub(crate) top_tokens: [u32; MAX_TOP_LOGPROBS],
        pub(crate) top_logprobs: [f32; MAX_TOP_LOGPROBS],
    }
}

const ADJUSTMENT_WORDS: usize = size_of::<Adjustment>() / size_of::<u32>();

/// Whether a [`Draw`] can say all that these settings do.
pub fn can_encode(sampling: &Sampling) -> bool {
    sampling.top_logprobs.is_none_or(|count| count <= MAX_TOP_LOGPROBS)
}

/// Fails unless every draw of a batch [can be encoded](can_encode).
pub fn check(batch: &Batch) -> Result<()> {
    ensure!(batch.draws().all(can_encode), "a draw wants too many log-probabilities; ask for logits");
    Ok(())
}

/// The most words that the masks and adjustments of one of the plan's steps can take.
pub(crate) fn max_list_words(plan: &Plan) -> usize {
    let (outputs, vocab) = (plan.limits.outputs, plan.widest_logits());
    outputs * mask_words(vocab) + (outputs * vocab).min(MAX_ADJUSTED_TOKENS) * ADJUSTMENT_WORDS
}

/// The most words that one draw's mask and adjustments take.
pub(crate) fn list_words(sampling: &Sampling) -> usize {
    sampling.mask.as_deref().map_or(0, <[u32]>::len) + sampling.adjusted_tokens().len() * ADJUSTMENT_WORDS
}

/// A mask has a bit for each token.
fn mask_words(vocab: usize) -> usize {
    vocab.div_ceil(u32::BITS as usize)
}

impl Draw {
    /// Describes a draw. Its mask and its adjustments are written in `words` at `end`, which moves past them.
    pub(crate) fn encode(
        sampling: &Sampling,
        place: usize,
        vocab: usize,
        words: &mut [u32],
        end: &mut usize,
    ) -> Self {
        let mask = sampling.mask.as_deref().map(|mask| &mask[..mask.len().min(mask_words(vocab))]);
        let mask_start = *end;
        crate::step::append(words, end, mask.unwrap_or_default());

        let adjustments_start = *end;
        let tokens = sampling.adjusted_tokens();
        *end += tokens.len() * ADJUSTMENT_WORDS;
        let (entries, _) = words[adjustments_start..*end].as_chunks_mut::<ADJUSTMENT_WORDS>();
        for (entry, &AdjustedToken { token, bias, count }) in entries.iter_mut().zip(tokens) {
            let count = count.map_or(ABSENT, |count| count as i32);
            Adjustment { token: token as i32, bias, count }.write(bytemuck::cast_slice_mut(entry));
        }

        let adjustments = sampling.adjustments.as_ref();
        let penalties = adjustments.map_or(Penalties::NONE, |adjustments| adjustments.penalties);
        let or_absent = |value: Option<usize>| value.map_or(ABSENT, |value| value as i32);
        Self {
            temperature: sampling.temperature,
            top_k: if (sampling.top_k as usize) < vocab { sampling.top_k } else { 0 },
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            key: [sampling.key as u32, (sampling.key >> u32::BITS) as u32],
            mask: mask_start as i32,
            mask_words: or_absent(mask.map(<[u32]>::len)),
            repetition_penalty: penalties.repetition,
            presence_penalty: penalties.presence,
            frequency_penalty: penalties.frequency,
            adjustments: adjustments_start as i32,
            adjustment_count: tokens.len() as i32,
            place: place as i32,
            pending: or_absent(adjustments.and_then(|adjustments| adjustments.pending)),
            top_logprobs: or_absent(sampling.top_logprobs.map(|count| count.min(vocab))),
        }
    }
}
