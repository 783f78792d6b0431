//! What limits a chat reply's tokens as they are sampled: a grammar, and a budget for its reasoning.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use celer_chat::ReasoningMarks;
use celer_tools::GrammarMatcher;

use crate::{Constraint, Tokenizer, mask};

/// Marks a reply's error as one that its own schema caused, and not the engine. Test for it with
/// `error.is::<GrammarFailure>()`.
#[derive(Debug)]
#[non_exhaustive]
pub struct GrammarFailure;

impl fmt::Display for GrammarFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the schema can't be followed")
    }
}

/// The memory that a grammar has grown to. The threads that build masks write it, and the readers of the replies
/// see it.
#[derive(Clone, Default)]
pub(super) struct GrammarSize(Arc<AtomicUsize>);

impl GrammarSize {
    pub(super) fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// The replies to one prompt share most of their grammar, so the largest of them counts and not their sum.
    fn raise_to(&self, bytes: usize) {
        self.0.fetch_max(bytes, Ordering::Relaxed);
    }
}

/// One reply's place in a grammar.
#[derive(Clone)]
pub(super) struct CompiledGrammar {
    matcher: GrammarMatcher,
    pub(super) size: GrammarSize,
}

impl From<GrammarMatcher> for CompiledGrammar {
    fn from(matcher: GrammarMatcher) -> Self {
        let size = GrammarSize::default();
        size.raise_to(matcher.bytes());
        Self { matcher, size }
    }
}

impl CompiledGrammar {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let allowed = self.matcher.mask().context(GrammarFailure)?;
        self.size.raise_to(self.matcher.bytes());
        Ok(allowed)
    }
}

pub(super) struct ChatConstraint {
    grammar: Option<CompiledGrammar>,
    /// Dropped once the reasoning is over.
    budget: Option<ReasoningBudget>,
}

impl ChatConstraint {
    /// Gives `None` if there is nothing to enforce, because a constrained draw has to wait for its mask.
    pub(super) fn boxed(
        grammar: Option<CompiledGrammar>,
        budget: Option<ReasoningBudget>,
    ) -> Option<Box<dyn Constraint>> {
        if grammar.is_none() && budget.is_none() {
            return None;
        }
        Some(Box::new(Self { grammar, budget }))
    }
}

impl Constraint for ChatConstraint {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let allowed = match &mut self.grammar {
            Some(grammar) => grammar.mask()?,
            None => None,
        };
        // A grammar doesn't let the reasoning close in the middle of a character, so the budget then waits a token.
        if let Some(budget) = &self.budget
            && let Some(token) = budget.forced_token()
            && allowed.as_ref().is_none_or(|allowed| mask::allows(allowed, token))
        {
            return Ok(Some(mask::only(token, budget.vocab).into()));
        }
        Ok(allowed)
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        if let Some(budget) = &mut self.budget
            && !budget.accept(token)
        {
            self.budget = None;
        }
        match &mut self.grammar {
            Some(grammar) => grammar.matcher.accept(token).context(GrammarFailure),
            None => Ok(()),
        }
    }
}

/// Closes the reasoning once it has had its tokens.
pub(super) struct ReasoningBudget {
    marks: ReasoningMarks,
    tokens_left: usize,
    /// The tokens of the closing mark that are still to be forced.
    closing: VecDeque<u32>,
    /// Enough of the latest text to hold a mark.
    recent: String,
    tokenizer: Tokenizer,
    vocab: usize,
}

impl ReasoningBudget {
    pub(super) fn new(
        tokens: usize,
        marks: ReasoningMarks,
        tokenizer: Tokenizer,
        vocab: usize,
    ) -> Result<Self> {
        let closing = tokenizer.encode(&marks.close)?.into();
        Ok(Self { marks, tokens_left: tokens, closing, recent: String::new(), tokenizer, vocab })
    }

    /// The next token of the closing mark, if the budget is spent.
    fn forced_token(&self) -> Option<u32> {
        if self.marks.is_open && self.tokens_left == 0 { self.closing.front().copied() } else { None }
    }

    /// Returns whether the reasoning may still go on.
    fn accept(&mut self, token: u32) -> bool {
        let ReasoningMarks { open, close, is_open, .. } = &mut self.marks;
        self.recent += &String::from_utf8_lossy(self.tokenizer.token_bytes(token));
        if !*is_open {
            // Reasoning comes first or not at all.
            self.recent = self.recent.trim_start().to_owned();
            *is_open = self.recent.contains(&*open);
            return *is_open || open.starts_with(&self.recent);
        }
        if self.tokens_left > 0 {
            self.tokens_left -= 1;
        } else if self.closing.front() == Some(&token) {
            self.closing.pop_front();
        }
        let has_closed = self.recent.contains(&*close);
        let kept_from = self.recent.floor_char_boundary(self.recent.len().saturating_sub(close.len()));
        self.recent.drain(..kept_from);
        !has_closed
    }
}
