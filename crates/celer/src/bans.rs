//! Keeps tokens out of a reply: those that the checkpoint bans, and the end tokens until it is long enough.

use std::sync::Arc;

use anyhow::Result;
use celer_checkpoint::GenerationConfig;

use crate::{Constraint, mask};

/// What a checkpoint's generation config bans.
#[derive(Default)]
pub(crate) struct Bans {
    /// These can't be the first token of a reply.
    at_start: Vec<u32>,
    /// The last token of each is banned wherever the others come just before it.
    sequences: Vec<Vec<u32>>,
    /// How many of the latest tokens a ban can depend on.
    reach: usize,
}

impl Bans {
    pub(crate) fn of(generation: &GenerationConfig) -> Self {
        let mut sequences = Vec::from_iter(generation.suppress_tokens.iter().map(|&token| vec![token]));
        sequences.extend_from_slice(&generation.bad_words_ids);
        let reach = sequences.iter().map(|sequence| sequence.len().saturating_sub(1)).max().unwrap_or(0);
        Self { at_start: generation.begin_suppress_tokens.clone(), sequences, reach }
    }
}

/// Applies the bans to one reply, on top of the reply's own constraint.
pub(crate) struct Censor {
    inner: Option<Box<dyn Constraint>>,
    bans: Arc<Bans>,
    /// The end tokens are banned until the reply has this many tokens.
    min_tokens: usize,
    end_tokens: Vec<u32>,
    vocab: usize,
    /// The latest tokens of the prompt and the reply, as far back as the bans reach.
    recent: Vec<u32>,
    generated: usize,
}

impl Censor {
    pub(crate) fn new(
        bans: Arc<Bans>,
        prompt: &[u32],
        min_tokens: usize,
        end_tokens: Vec<u32>,
        vocab: usize,
    ) -> Self {
        let recent = prompt[prompt.len().saturating_sub(bans.reach)..].to_vec();
        Self { inner: None, bans, min_tokens, end_tokens, vocab, recent, generated: 0 }
    }

    /// The reply's whole constraint. If nothing will ever be banned, that is just `inner`.
    pub(crate) fn around(self, inner: Option<Box<dyn Constraint>>) -> Option<Box<dyn Constraint>> {
        if self.bans.sequences.is_empty() && self.banned().is_empty() {
            return inner;
        }
        Some(Box::new(Self { inner, ..self }))
    }

    /// The tokens that can't come next.
    fn banned(&self) -> Vec<u32> {
        let mut banned = Vec::new();
        for sequence in &self.bans.sequences {
            if let Some((&last, before)) = sequence.split_last()
                && self.recent.ends_with(before)
            {
                banned.push(last);
            }
        }
        if self.generated == 0 {
            banned.extend(&self.bans.at_start);
        }
        if self.generated < self.min_tokens {
            banned.extend(&self.end_tokens);
        }
        banned
    }
}

impl Constraint for Censor {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let allowed = match &mut self.inner {
            Some(inner) => inner.mask()?,
            None => None,
        };
        let banned = self.banned();
        if banned.is_empty() {
            return Ok(allowed);
        }
        let mut remaining = match &allowed {
            Some(allowed) => allowed.to_vec(),
            None => mask::all(self.vocab),
        };
        mask::ban_padding(&mut remaining, self.vocab);
        for token in banned {
            mask::ban(&mut remaining, token);
        }
        // A grammar wins if the bans would leave it nothing, as when it is complete and can only end.
        if allowed.is_some() && remaining.iter().all(|&word| word == 0) {
            return Ok(allowed);
        }
        Ok(Some(remaining.into()))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.generated += 1;
        self.recent.push(token);
        self.recent.drain(..self.recent.len().saturating_sub(self.bans.reach));
        match &mut self.inner {
            Some(inner) => inner.accept(token),
            None => Ok(()),
        }
    }

    fn is_fixed(&self) -> bool {
        let is_past_start = self.generated > 0 || self.bans.at_start.is_empty();
        let may_end = self.generated >= self.min_tokens;
        let is_inner_fixed = self.inner.as_ref().is_none_or(|inner| inner.is_fixed());
        is_past_start && may_end && self.bans.reach == 0 && is_inner_fixed
    }
}
