//! Teacher forcing: the logits at every position of given tokens.

use anyhow::{Result, bail, ensure};
use celer_core::{Batch, Output, Span, StepResult, Token, Want};

use crate::EngineCore;
use crate::memory::Lease;
use crate::request::check_ids;
use crate::sampler::{NOT_FINITE, all_finite};

const NO_ROOM: &str = "the sequences don't fit the KV cache together; give it more memory";

impl EngineCore {
    /// Feeds `width` tokens of each sequence a step, all in one batch, and calls `visit` with each row's
    /// sequence, position and logits. The prefix cache takes no part, and no request may be in progress.
    pub fn score(
        &mut self,
        sequences: &[&[u32]],
        width: usize,
        mut visit: impl FnMut(usize, usize, Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        ensure!(self.drain()?, "the engine can't score while it has requests");
        let (context, limits) = (self.context(), &self.scheduler.limits);
        let rows: usize = sequences.iter().map(|tokens| tokens.len().min(width)).sum();
        let most = limits.rows.min(limits.outputs);
        ensure!(width > 0 && rows <= most, "a step can score 1 to {most} tokens, not {rows}");
        ensure!(sequences.len() <= limits.spans, "a step takes at most {} sequences", limits.spans);
        for tokens in sequences {
            let length = tokens.len();
            ensure!(
                length <= context,
                "{length} tokens don't fit a context of {context}; give fewer or raise the context size"
            );
            check_ids(tokens.iter().copied(), self.vocab())?;
        }

        let mut leases = Vec::new();
        let result = (|| {
            for tokens in sequences {
                leases.push(self.scheduler.memory.lease(tokens.len()).ok_or(anyhow::Error::msg(NO_ROOM))?);
            }
            while self.score_step(sequences, &mut leases, width, &mut visit)? {}
            Ok(())
        })();
        leases.iter_mut().for_each(|lease| self.scheduler.memory.release(lease, &[]));
        result
    }

    /// Runs one step, unless no token is left.
    fn score_step(
        &mut self,
        sequences: &[&[u32]],
        leases: &mut [Lease],
        width: usize,
        visit: &mut impl FnMut(usize, usize, Vec<f32>) -> Result<()>,
    ) -> Result<bool> {
        let memory = &mut self.scheduler.memory;
        let (mut batch, mut places) = (Batch::default(), Vec::new());
        for (index, (tokens, lease)) in sequences.iter().zip(leases).enumerate() {
            let positions = lease.fed..tokens.len().min(lease.fed.saturating_add(width));
            if positions.is_empty() {
                continue;
            }
            // With no tokens to go by, nothing is published.
            memory.settle(lease, &[]);
            ensure!(memory.reserve(lease, positions.len()) == positions.len(), NO_ROOM);
            let mut span = Span::default();
            lease.feed(places.len()..places.len() + positions.len(), &mut span);
            batch.spans.push(span);
            batch.tokens.extend(tokens[positions.clone()].iter().map(|&id| Token::Id(id)));
            places.extend(positions.map(|position| (index, position)));
        }
        if places.is_empty() {
            return Ok(false);
        }
        batch.copies.append(&mut memory.copies);
        batch.outputs.extend((0..places.len()).map(|row| Output { row, want: Want::Logits }));
        self.program.submit(&batch)?;
        let results = self.program.collect()?;
        ensure!(results.len() == places.len(), "the backend did not answer each output of a step");
        for ((index, position), result) in places.into_iter().zip(results) {
            let StepResult::Logits(logits) = result else {
                bail!("the backend gave a token in place of logits")
            };
            ensure!(all_finite(&logits), "at position {position}, {NOT_FINITE}");
            visit(index, position, logits)?;
        }
        Ok(true)
    }
}
