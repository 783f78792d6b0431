//! The one kind of step: what goes in, and what comes back.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::{BLOCK_TOKENS, Sampling, States};

/// The sizes that a program is built for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a step.
    pub rows: usize,
    /// Outputs in a step.
    pub outputs: usize,
    /// Sequences in a step.
    pub spans: usize,
    /// Tokens in a sequence.
    pub context: usize,
    /// Blocks in each pool.
    pub blocks: Vec<usize>,
    /// Copies of the recurrent state.
    pub slots: usize,
}

/// Tokens of one or more sequences. Prefill, decode and checking a draft are all this.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Carried out in order, before the tokens run.
    pub copies: Vec<StateCopy>,
    pub tokens: Vec<Token>,
    /// They cover `tokens` in order, each for a different sequence.
    pub spans: Vec<Span>,
    pub outputs: Vec<Output>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// The token that this output of the step before chose, which the host need not have seen yet.
    Chosen(usize),
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row.
    pub position: usize,
    /// For each pool, the block of every [`BLOCK_TOKENS`] positions up to the last row. An entry that lies
    /// wholly before the first row's window may name any block.
    pub tables: Vec<Vec<u32>>,
    /// Where its recurrent state is.
    pub slot: u32,
    /// The sequence, tokens still to be fed included, is past the model's [`States::short_limit`].
    pub long: bool,
}

/// A row whose logits are wanted.
#[derive(Clone, Debug)]
pub struct Output {
    pub row: usize,
    pub want: Want,
}

#[derive(Clone, Debug)]
pub enum Want {
    Logits,
    /// Only for settings that the program [can sample](crate::Program::can_sample).
    Token(Sampling),
}

/// Snapshots or forks state. The engine shares whole blocks, so only the conformance suite copies one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateCopy {
    Block { pool: usize, from: u32, to: u32 },
    Slot { from: u32, to: u32 },
}

/// The answer to one [`Output`].
#[derive(Clone, Debug, PartialEq)]
pub enum StepResult {
    Logits(Vec<f32>),
    Token(u32),
    /// No token could be chosen: a logit was not finite, or the mask allowed none. A [`Token::Chosen`] that
    /// refers to it reads as id 0.
    NoToken,
}

impl Batch {
    /// Each row's span and position, in order.
    pub fn rows(&self) -> impl Iterator<Item = (&Span, usize)> {
        self.spans.iter().flat_map(|span| (span.position..).take(span.rows.len()).map(move |at| (span, at)))
    }

    /// Checks every index, so that kernels may trust them. `previous` counts the last step's outputs.
    pub(crate) fn check(
        &self,
        limits: &Limits,
        states: &States,
        vocab: usize,
        previous: usize,
    ) -> Result<()> {
        let rows = self.tokens.len();
        ensure!((1..=limits.rows).contains(&rows), "a step takes 1 to {} tokens, not {rows}", limits.rows);
        ensure!(self.spans.len() <= limits.spans, "a step takes at most {} sequences", limits.spans);
        ensure!(self.outputs.len() <= limits.outputs, "a step gives at most {} outputs", limits.outputs);
        ensure!(self.outputs.iter().all(|output| output.row < rows), "an output names a row past the end");
        for token in &self.tokens {
            match *token {
                Token::Id(id) => ensure!((id as usize) < vocab, "token id {id} is outside 0..{vocab}"),
                Token::Chosen(index) => ensure!(index < previous, "the step before had no output {index}"),
            }
        }
        let check_slot = |slot: u32| -> Result<()> {
            ensure!(states.recurrent.is_empty() || (slot as usize) < limits.slots, "there is no slot {slot}");
            Ok(())
        };
        let check_block = |pool: usize, block: u32| -> Result<()> {
            let blocks = *limits.blocks.get(pool).context("there is no such pool")?;
            ensure!((block as usize) < blocks, "pool {pool} has no block {block}");
            Ok(())
        };
        let mut next = 0;
        for span in &self.spans {
            ensure!(span.rows.start == next && !span.rows.is_empty(), "spans must cover the tokens in order");
            next = span.rows.end;
            let end = span.position.saturating_add(span.rows.len());
            ensure!(end <= limits.context, "{end} tokens don't fit a context of {}", limits.context);
            ensure!(span.tables.len() == states.pools.len(), "a span needs one block table for each pool");
            for (pool, table) in span.tables.iter().enumerate() {
                let used = table.get(..end.div_ceil(BLOCK_TOKENS)).context("a block table is too short")?;
                check_block(pool, used.iter().copied().max().unwrap_or(0))?;
            }
            check_slot(span.slot)?;
        }
        ensure!(next == rows, "spans must cover the tokens in order");
        self.copies.iter().try_for_each(|copy| match *copy {
            StateCopy::Block { pool, from, to } => check_block(pool, from.max(to)),
            StateCopy::Slot { from, to } => check_slot(from.max(to)),
        })
    }
}
