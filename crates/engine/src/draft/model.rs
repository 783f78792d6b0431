//! Guesses with a smaller model, which follows each sequence in state of its own.

use std::collections::HashMap;

use anyhow::Result;
use celer_core::{Batch, Output, Sampling, Span, StepResult, Token, Want};

use super::Guesser;
use crate::memory::Lease;
use crate::sample::draw;
use crate::sampler::all_finite;
use crate::sequence::Sequence;
use crate::{EngineCore, RequestId};

pub(super) struct DraftModel {
    engine: EngineCore,
    /// `None` for a sequence that the model can't follow: it lacks the room or a token.
    followers: HashMap<RequestId, Option<Follower>>,
    scratch: Vec<f32>,
}

#[derive(Default)]
struct Follower {
    lease: Lease,
    /// The sequence's length at the last guess, and what was guessed.
    length: usize,
    guesses: Vec<u32>,
}

impl DraftModel {
    pub(super) fn new(engine: EngineCore) -> Self {
        Self { engine, followers: HashMap::new(), scratch: Vec::new() }
    }

    /// Reads on in the sequence and, once at its end, guesses afresh. False means that it can follow no further.
    fn advance(&mut self, follower: &mut Follower, sequence: &Sequence, count: usize) -> Result<bool> {
        let (Follower { lease, length, guesses }, tokens) = (follower, &sequence.tokens[..]);
        let (memory, rows) = (&mut self.engine.scheduler.memory, self.engine.scheduler.limits.rows);
        let kept =
            guesses.drain(..).zip(&tokens[*length..]).take_while(|(guess, token)| guess == *token).count();
        memory.rewind(lease, (*length + kept).min(tokens.len() - 1));
        if *length == 0 || lease.long != memory.is_long(tokens.len()) {
            memory.release(lease, &[]);
            let Some(fresh) = memory.lease(tokens.len()) else { return Ok(false) };
            *lease = fresh;
        }
        *length = tokens.len();
        let unknown = tokens[lease.fed..].iter().any(|&token| token as usize >= self.engine.vocab());
        if unknown || tokens.len() + count > self.engine.context() {
            return Ok(false);
        }

        let memory = &mut self.engine.scheduler.memory;
        memory.settle(lease, &[]);
        let end = lease.fed + memory.reserve(lease, rows.min(tokens.len() - lease.fed));
        if end == lease.fed {
            return Ok(false);
        }
        let sampling = (end == tokens.len()).then(|| sequence.sampler.sampling(end));
        let mut next = self.feed(lease, &tokens[lease.fed..end], sampling)?;
        // Every reply waits meanwhile, so a long prompt is read over several steps.
        if end < tokens.len() {
            return Ok(true);
        }
        guesses.extend(next);
        let can_rewind = self.engine.scheduler.memory.save(lease);
        while let Some(token) = next.filter(|_| can_rewind && guesses.len() < count) {
            if self.engine.scheduler.memory.reserve(lease, 1) == 0 {
                break;
            }
            // With the reply's own noise, the two models mostly draw alike.
            let sampling = Sampling { mask: None, ..sequence.sampler.sampling(lease.fed + 1) };
            next = self.feed(lease, &[token], Some(sampling))?;
            guesses.extend(next);
        }
        Ok(true)
    }

    /// Runs one step, and draws a token after its last row if given the settings.
    fn feed(&mut self, lease: &mut Lease, tokens: &[u32], sampling: Option<Sampling>) -> Result<Option<u32>> {
        let program = &mut self.engine.program;
        let mut span = Span::default();
        lease.feed(0..tokens.len(), &mut span);
        let output = sampling.clone().map(|sampling| {
            let want = if program.can_sample(&sampling) { Want::Token(sampling) } else { Want::Logits };
            Output { row: tokens.len() - 1, want }
        });
        program.submit(&Batch {
            copies: std::mem::take(&mut self.engine.scheduler.memory.copies),
            tokens: tokens.iter().map(|&token| Token::Id(token)).collect(),
            spans: vec![span],
            outputs: output.into_iter().collect(),
        })?;
        Ok(match program.collect()?.pop().zip(sampling) {
            Some((StepResult::Token(token), _)) => Some(token),
            Some((StepResult::Logits(mut logits), sampling)) if all_finite(&logits) => {
                draw(&mut logits, &sampling, &mut self.scratch)
            }
            _ => None,
        })
    }
}

impl Guesser for DraftModel {
    fn is_promising(&mut self, sequence: &Sequence) -> bool {
        self.followers.get(&sequence.id).is_none_or(Option::is_some)
    }

    fn guess(&mut self, sequence: &Sequence, count: usize, guesses: &mut Vec<u32>) -> Result<()> {
        let entry = self.followers.entry(sequence.id).or_insert_with(|| Some(Follower::default()));
        let Some(mut follower) = entry.take() else { return Ok(()) };
        if self.advance(&mut follower, sequence, count)? {
            guesses.extend(&follower.guesses);
            self.followers.insert(sequence.id, Some(follower));
        } else {
            self.engine.scheduler.memory.release(&mut follower.lease, &[]);
        }
        Ok(())
    }

    fn forget(&mut self, id: RequestId) {
        if let Some(mut follower) = self.followers.remove(&id).flatten() {
            self.engine.scheduler.memory.release(&mut follower.lease, &[]);
        }
    }
}
