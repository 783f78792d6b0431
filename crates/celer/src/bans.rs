//! Keeps tokens out of a reply: those that the checkpoint bans, and its end before it has its least length.

use std::sync::Arc;

use anyhow::Result;
use celer_checkpoint::Generation;

use crate::Constraint;

/// What a checkpoint's generation config bans.
#[derive(Default)]
pub(crate) struct Bans {
    at_start: Vec<u32>,
    /// The last token of each is banned wherever the others come just before it.
    sequences: Vec<Vec<u32>>,
}

impl Bans {
    pub(crate) fn of(generation: &Generation) -> Self {
        let suppressed = generation.suppress_tokens.iter().map(|&token| vec![token]);
        let sequences = suppressed.chain(generation.bad_words_ids.iter().cloned()).collect();
        Self { at_start: generation.begin_suppress_tokens.clone(), sequences }
    }

    /// How many of the latest tokens a ban can depend on.
    fn reach(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.len() - 1).max().unwrap_or(0)
    }
}

/// Applies the bans to one reply, within its own constraint.
pub(crate) struct Censor {
    pub(crate) inner: Option<Box<dyn Constraint>>,
    pub(crate) bans: Arc<Bans>,
    pub(crate) min_tokens: usize,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) vocab: usize,
    /// The latest tokens of the prompt and the reply.
    pub(crate) recent: Vec<u32>,
    pub(crate) generated: usize,
}

impl Censor {
    /// The constraint of a reply to `prompt`, which is only the inner one if nothing is banned.
    pub(crate) fn after(mut self, prompt: &[u32]) -> Option<Box<dyn Constraint>> {
        if self.bans.sequences.is_empty() && self.banned().next().is_none() {
            return self.inner;
        }
        self.recent = prompt[prompt.len().saturating_sub(self.bans.reach())..].into();
        Some(Box::new(self))
    }

    fn banned(&self) -> impl Iterator<Item = u32> {
        let sequences = self.bans.sequences.iter().filter_map(|sequence| sequence.split_last());
        let completing = sequences.filter(|(_, before)| self.recent.ends_with(before)).map(|(last, _)| last);
        let first = self.bans.at_start.iter().filter(|_| self.generated == 0);
        let ending = self.end_tokens.iter().filter(|_| self.generated < self.min_tokens);
        completing.chain(first).chain(ending).copied()
    }
}

impl Constraint for Censor {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let allowed = self.inner.as_mut().map(|inner| inner.mask()).transpose()?.flatten();
        if self.banned().next().is_none() {
            return Ok(allowed);
        }
        let mut mask = allowed.as_deref().map_or_else(|| vec![u32::MAX; self.vocab.div_ceil(32)], Vec::from);
        for token in
            self.banned().map(|token| token as usize).chain(self.vocab..self.vocab.next_multiple_of(32))
        {
            if let Some(word) = mask.get_mut(token / 32) {
                *word &= !(1 << (token % 32));
            }
        }
        // A grammar may have nothing else left, as when it is complete and can only end.
        let is_empty = mask.iter().all(|&word| word == 0);
        Ok(allowed.filter(|_| is_empty).or_else(|| Some(mask.into())))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.generated += 1;
        self.recent.push(token);
        self.recent.drain(..self.recent.len().saturating_sub(self.bans.reach()));
        self.inner.as_mut().map_or(Ok(()), |inner| inner.accept(token))
    }

    fn is_fixed(&self) -> bool {
        let is_past_start = self.generated >= self.min_tokens.max(self.bans.at_start.len().min(1));
        is_past_start && self.bans.reach() == 0 && self.inner.as_ref().is_none_or(|inner| inner.is_fixed())
    }
}
