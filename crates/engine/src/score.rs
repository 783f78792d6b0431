//! Scores several sequences in lockstep, so that the caller knows the shape of every step.
//!
//! Which kernels run depends on a step's row count. Tracing and checking a backend therefore need exact chunk
//! sizes, where the scheduler would shrink a chunk or let a sequence wait when memory is short.

use anyhow::{Result, ensure};

use crate::engine_core::EngineCore;
use crate::event::{Event, RequestId, Update};
use crate::request::ScoreRequest;

impl EngineCore {
    /// Does the work of [`Engine::score`](crate::Engine::score). No other request may be in progress.
    pub fn score(
        &mut self,
        sequences: &[&[u32]],
        width: usize,
        visit: impl FnMut(usize, usize, Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        ensure!(!self.has_requests(), "the engine can't score while it has requests");
        // A step may still be running for a request that has ended.
        while !self.is_idle() {
            self.step(&mut Vec::new())?;
        }
        let limits = self.runner().limits();
        let rows = rows_in_step(sequences, 0, width);
        let most = limits.rows.min(limits.outputs);
        ensure!(width > 0 && rows <= most, "a step can score 1 to {most} tokens, not {rows}");
        ensure!(sequences.len() <= limits.spans, "a step takes at most {} sequences", limits.spans);

        let mut ids = Vec::new();
        let outcome = self.score_in_lockstep(sequences, width, &mut ids, visit);
        // After an error, some of the requests are still there.
        for id in ids {
            self.cancel(id);
        }
        outcome
    }

    /// Queues a request for each sequence, notes its id in `ids`, and steps until all have finished.
    fn score_in_lockstep(
        &mut self,
        sequences: &[&[u32]],
        width: usize,
        ids: &mut Vec<RequestId>,
        mut visit: impl FnMut(usize, usize, Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        for tokens in sequences {
            ids.push(
                self.add_scoring(ScoreRequest { chunk_size: width, ..ScoreRequest::new(tokens.to_vec()) })?,
            );
        }
        let mut events = Vec::new();
        let mut start = 0;
        while !self.is_idle() {
            self.step(&mut events)?;
            ensure!(
                has_failure(&events) || count_logits(&events) == rows_in_step(sequences, start, width),
                "the sequences don't fit the KV cache together; give it more memory"
            );
            start = start.saturating_add(width);

            events.sort_by_key(|event| event.id);
            for event in events.drain(..) {
                let sequence = ids.partition_point(|&id| id < event.id);
                match event.update {
                    Update::Logits { position, logits } => visit(sequence, position, logits)?,
                    Update::Failed(error) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// The rows in the step that takes `width` tokens of each sequence from position `start` on.
fn rows_in_step(sequences: &[&[u32]], start: usize, width: usize) -> usize {
    sequences.iter().map(|tokens| tokens.len().saturating_sub(start).min(width)).sum()
}

fn count_logits(events: &[Event]) -> usize {
    events.iter().filter(|event| matches!(event.update, Update::Logits { .. })).count()
}

fn has_failure(events: &[Event]) -> bool {
    events.iter().any(|event| matches!(event.update, Update::Failed(_)))
}
