//! Scoring, or teacher forcing: the logits at every position of given tokens.

use anyhow::{Result, bail, ensure};
use celer_core::{StepResult, Token, Want};

use crate::event::{Event, FinishReason, Update};
use crate::runner::Runner;
use crate::sampling::{NOT_FINITE, all_finite};
use crate::sequence::Sequence;

pub(crate) struct ScoringTask {
    /// The most positions that are scored in one step.
    chunk_size: usize,
    /// How many positions have had their logits reported. After a preemption, these are computed again with
    /// no outputs.
    scored: usize,
}

impl ScoringTask {
    pub(crate) fn new(chunk_size: usize) -> Self {
        Self { chunk_size, scored: 0 }
    }

    pub(super) fn needs_steps(&self, sequence: &Sequence) -> bool {
        self.scored < sequence.len()
    }

    pub(super) fn longest_chunk(&self, sequence: &Sequence, outputs: usize) -> usize {
        let to_score = (sequence.len() - self.scored).min(self.chunk_size).min(outputs);
        self.to_recompute(sequence) + to_score
    }

    fn to_recompute(&self, sequence: &Sequence) -> usize {
        self.scored - sequence.lease.computed()
    }

    /// A step with logits is always collected before the next is planned. That keeps `scored` up to date, and
    /// means that only one step's logits exist at a time.
    pub(super) fn schedule(&self, sequence: &mut Sequence, chunk: usize, runner: &mut Runner) -> bool {
        let recomputed = self.to_recompute(sequence);
        let tokens = &sequence.tokens[sequence.lease.computed()..][..chunk];
        let rows = runner.feed(&mut sequence.lease, tokens.iter().copied().map(Token::Id));
        for row in rows.skip(recomputed) {
            runner.add_output(row, Want::Logits);
        }
        chunk > recomputed
    }

    pub(super) fn deliver(
        &mut self,
        sequence: &Sequence,
        results: impl Iterator<Item = StepResult>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        for result in results {
            let StepResult::Logits(logits) = result else {
                bail!("the backend gave a token in place of logits");
            };
            let position = self.scored;
            ensure!(all_finite(&logits), "at position {position}, {NOT_FINITE}");
            events.push(sequence.event(Update::Logits { position, logits }));
            self.scored += 1;
        }
        if self.needs_steps(sequence) { Ok(None) } else { Ok(Some(FinishReason::Length)) }
    }
}
