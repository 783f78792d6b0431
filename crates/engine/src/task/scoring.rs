//! Scoring, or teacher forcing: what the model predicts at every position of given tokens.

use anyhow::{Result, bail, ensure};
use celer_core::{Adjustments, Penalties, Sampling, StepResult, Token, Want};

use super::GenerationTask;
use crate::event::{Event, Update};
use crate::runner::Runner;
use crate::sampling::{Logprobs, NOT_FINITE, all_finite};
use crate::sequence::Sequence;

/// Far above any logit, and far enough below the greatest float that adding one can't overflow.
const FORCING_BIAS: f32 = 1e30;

pub(crate) struct ScoringTask {
    /// The most positions that are scored in one step.
    chunk_size: usize,
    /// How many positions have been scored. After a preemption, these are computed again with no outputs.
    scored: usize,
    /// Without it, each position's logits are reported.
    prompt: Option<Box<ScoredPrompt>>,
}

/// A prompt whose tokens' log-probabilities are wanted before its reply.
struct ScoredPrompt {
    /// How many of the likeliest tokens go with each.
    top: usize,
    logprobs: Vec<Logprobs>,
    reply: GenerationTask,
}

impl ScoringTask {
    pub(crate) fn new(chunk_size: usize) -> Self {
        Self { chunk_size, scored: 0, prompt: None }
    }

    /// Scores a prompt of two tokens or more. The `reply` then goes on from the same state.
    pub(crate) fn before_reply(top: usize, mut reply: GenerationTask) -> Self {
        reply.may_draft = false;
        Self {
            prompt: Some(ScoredPrompt { top, logprobs: Vec::new(), reply }.into()),
            ..Self::new(usize::MAX)
        }
    }

    /// What follows a prompt's last token is the reply's first, so that position is left to the reply.
    fn left_to_score(&self, sequence: &Sequence) -> usize {
        sequence.len() - usize::from(self.prompt.is_some()) - self.scored
    }

    pub(super) fn needs_steps(&self, sequence: &Sequence) -> bool {
        self.left_to_score(sequence) > 0
    }

    pub(super) fn longest_chunk(&self, sequence: &Sequence, outputs: usize) -> usize {
        self.to_recompute(sequence) + self.left_to_score(sequence).min(self.chunk_size).min(outputs)
    }

    fn to_recompute(&self, sequence: &Sequence) -> usize {
        self.scored - sequence.lease.computed()
    }

    /// A step with scores is always collected before the next is planned. That keeps `scored` up to date, and
    /// means that only one step's logits exist at a time.
    pub(super) fn schedule(&self, sequence: &mut Sequence, chunk: usize, runner: &mut Runner) -> bool {
        let recomputed = self.to_recompute(sequence);
        let tokens = &sequence.tokens[sequence.lease.computed()..][..chunk];
        let rows = runner.feed(&mut sequence.lease, tokens.iter().copied().map(Token::Id));
        for (row, position) in rows.skip(recomputed).zip(self.scored..) {
            let draw =
                self.prompt.as_ref().map(|prompt| forced_draw(sequence.tokens[position + 1], prompt.top));
            let on_device = draw.filter(|draw| runner.can_sample(std::slice::from_ref(draw)));
            runner.add_output(row, on_device.map_or(Want::Logits, Want::Token));
        }
        chunk > recomputed
    }

    pub(super) fn deliver(
        &mut self,
        sequence: &Sequence,
        results: impl Iterator<Item = StepResult>,
        events: &mut Vec<Event>,
    ) -> Result<()> {
        for result in results {
            let position = self.scored;
            let is_finite = match &result {
                StepResult::Logits(logits) => all_finite(logits),
                other => *other != StepResult::NoToken,
            };
            ensure!(is_finite, "at position {position}, {NOT_FINITE}");
            match (result, &mut self.prompt) {
                (StepResult::Logits(logits), None) => {
                    events.push(sequence.event(Update::Logits { position, logits }))
                }
                (StepResult::Logits(logits), Some(prompt)) => {
                    prompt.logprobs.push(Logprobs::of(&logits, sequence.tokens[position + 1], prompt.top));
                }
                (StepResult::TokenWithLogprobs { logprob, rank, top, .. }, Some(prompt)) => {
                    prompt.logprobs.push(Logprobs { chosen: logprob, rank, top });
                }
                _ => bail!("the backend did not give what was asked of it for scoring"),
            }
            self.scored += 1;
        }
        Ok(())
    }

    /// Once a prompt has been scored, reports that and gives the task of its reply.
    pub(super) fn take_reply(
        &mut self,
        sequence: &Sequence,
        events: &mut Vec<Event>,
    ) -> Option<GenerationTask> {
        let is_done = !self.needs_steps(sequence);
        let ScoredPrompt { logprobs, reply, .. } = *self.prompt.take_if(|_| is_done)?;
        events.push(sequence.event(Update::PromptLogprobs(logprobs)));
        Some(reply)
    }
}

/// A draw that can only choose `token`. Its log-probabilities are the model's own, so the device scores the token, and
/// no logits come to the host.
fn forced_draw(token: u32, top: usize) -> Sampling {
    let adjustments = Adjustments::new(Penalties::NONE, &[(token, FORCING_BIAS)], &[]);
    Sampling { adjustments: Some(adjustments), top_logprobs: Some(top), ..Sampling::GREEDY }
}
