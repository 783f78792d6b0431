//! What limits a reply's tokens as they are drawn: a grammar, and a budget for its reasoning.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use celer::{Constraint, Model, Tokenizer};
use celer_chat::ReasoningMarks;
use celer_tools::GrammarMatcher;

/// Marks a failure that the request's own schema caused.
#[derive(Debug)]
pub(crate) struct GrammarFailure;

impl fmt::Display for GrammarFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the schema can't be followed")
    }
}

#[derive(Clone)]
pub(crate) struct Restraints {
    pub(crate) grammar: Option<GrammarMatcher>,
    /// Where the grammar's size is reported. The replies to one request share most of it.
    pub(crate) grammar_bytes: Arc<AtomicUsize>,
    pub(crate) budget: Option<ReasoningBudget>,
}

impl Restraints {
    /// None where there is nothing to enforce, since a constrained step has to wait for the one before.
    pub(crate) fn boxed(&self) -> Option<Box<dyn Constraint>> {
        (self.grammar.is_some() || self.budget.is_some()).then(|| Box::new(self.clone()) as _)
    }
}

impl Constraint for Restraints {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let allowed =
            self.grammar.as_mut().map(GrammarMatcher::mask).transpose().context(GrammarFailure)?.flatten();
        self.grammar_bytes
            .fetch_max(self.grammar.as_ref().map_or(0, GrammarMatcher::bytes), Ordering::Relaxed);
        let forced = self.budget.as_ref().and_then(ReasoningBudget::mask);
        // A grammar won't let the reasoning close inside a character, so that waits a token.
        let agrees = |forced: &Arc<[u32]>| {
            allowed.as_ref().is_none_or(|allowed| allowed.iter().zip(forced.iter()).any(|(a, b)| a & b != 0))
        };
        Ok(forced.filter(agrees).or(allowed))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.budget.take_if(|budget| !budget.accept(token));
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.accept(token).context(GrammarFailure))
    }
}

/// Closes the reasoning once it has had its tokens.
#[derive(Clone)]
pub(crate) struct ReasoningBudget {
    marks: ReasoningMarks,
    left: usize,
    /// The tokens of the closing mark that are still to be forced.
    closing: VecDeque<u32>,
    /// Enough of the latest text to hold a mark.
    recent: String,
    tokenizer: Tokenizer,
    vocab: usize,
}

impl ReasoningBudget {
    pub(crate) fn new(tokens: usize, marks: ReasoningMarks, model: &Model) -> Result<Self> {
        let tokenizer = model.prompter().tokenizer.clone();
        let closing = tokenizer.encode(&marks.close)?.into();
        Ok(Self { marks, left: tokens, closing, recent: String::new(), tokenizer, vocab: model.vocab() })
    }

    fn mask(&self) -> Option<Arc<[u32]>> {
        let token = *self.closing.front().filter(|_| self.marks.is_open && self.left == 0)? as usize;
        Some((0..self.vocab.div_ceil(32)).map(|word| u32::from(word == token / 32) << (token % 32)).collect())
    }

    /// Says whether the reasoning may still go on.
    fn accept(&mut self, token: u32) -> bool {
        let ReasoningMarks { open, close, is_open, .. } = &mut self.marks;
        self.recent += &String::from_utf8_lossy(self.tokenizer.token_bytes(token));
        if !*is_open {
            // Reasoning comes first or not at all.
            self.recent = self.recent.trim_start().to_owned();
            *is_open = self.recent.contains(&*open);
            return *is_open || open.starts_with(&self.recent);
        }
        match self.left.checked_sub(1) {
            Some(left) => self.left = left,
            None => _ = self.closing.pop_front_if(|next| *next == token),
        }
        let has_closed = self.recent.contains(&*close);
        self.recent.drain(..self.recent.floor_char_boundary(self.recent.len().saturating_sub(close.len())));
        !has_closed
    }
}
