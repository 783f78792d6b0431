//! The one kind of step: what goes in, and what comes back.

use std::ops::Range;
use std::sync::Arc;

use crate::{BATCH_INVARIANT_ROWS, GraphId, InputId, OutputId, Place, Rows, Sampling};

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

/// One run of one graph, over tokens of one or more sequences. Prefill, decode and checking a draft are all this.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The main graph, by default.
    pub graph: GraphId,
    /// Carried out in order, before the graph runs.
    pub copies: Vec<StateCopy>,
    /// One for each row, or none if the graph takes no token ids.
    pub tokens: Vec<Token>,
    /// They cover the step's rows in order, each for a different sequence.
    pub spans: Vec<Span>,
    /// The rows of the graph's [other inputs](crate::Graph::input). The feeds of one input follow each other, and
    /// together fill it.
    pub feeds: Vec<Feed>,
    /// The selected rows.
    pub outputs: Vec<Output>,
    /// The device keeps a list of [chosen tokens](Token::Chosen). A step that draws replaces one entry for each of its
    /// outputs, from this one on.
    pub first_chosen: usize,
    /// The graph's outputs that the host wants. The others stay on the device.
    pub reads: Vec<OutputId>,
    pub kernel_choice: KernelChoice,
    pub part: Part,
}

/// One of some equal shares of a graph's calls. A vision tower may run in several steps, which differ in nothing else,
/// with other graphs' steps between them. Only the first is fed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub index: usize,
    pub count: usize,
}

impl Default for Part {
    /// The whole graph.
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl Part {
    /// Its share of a list that has an item for each call.
    pub fn of<T>(self, calls: &[T]) -> &[T] {
        &calls[self.range(calls.len())]
    }

    /// Its share of this many calls.
    pub fn range(self, calls: usize) -> Range<usize> {
        calls * self.index / self.count..calls * (self.index + 1) / self.count
    }
}

/// What decides which kernels a step runs, and so in which order its sums are added.
///
/// The two choices that ignore the step's size make a device [deterministic](crate::Abilities::deterministic).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KernelChoice {
    /// Whichever are fastest for this many rows.
    #[default]
    BySize,
    /// Those that suit a prompt, however few rows there are.
    Prefill,
    /// Those that suit replies, however many rows there are. The step has at most [`Limits::decode_rows`], and no
    /// span has more than [`BATCH_INVARIANT_ROWS`].
    Decode,
}

impl KernelChoice {
    /// The row count for which prefill's kernels are chosen.
    pub const PREFILL_ROWS: usize = 512;

    /// The choice for the ops whose values have such rows. Even a prompt selects only a few of its rows, so the
    /// ops on those are like decoding.
    pub fn for_rows(self, rows: Rows) -> Self {
        if self == Self::Prefill && rows.group().is_none() { Self::Decode } else { self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// The token that an earlier step left at this place in the [list](Batch::first_chosen). The host need not have
    /// seen it yet.
    Chosen(usize),
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row.
    pub position: usize,
    /// For each pool, the block of every [`BLOCK_TOKENS`](crate::BLOCK_TOKENS) positions up to the last row. An
    /// entry that lies wholly before the first row's window may name any block. A graph with no KV cache needs none.
    pub tables: Vec<Vec<u32>>,
    /// Where its recurrent state is.
    pub slot: u32,
    /// The state after each of the span's last rows goes to one of these slots instead, so that draft tokens can be
    /// taken back by choosing a slot. The first row has none, and such a span is no longer than
    /// [`BATCH_INVARIANT_ROWS`].
    pub draft_slots: Vec<u32>,
    /// The sequence, tokens still to be fed included, is past the model's
    /// [`short_limit`](crate::States::short_limit).
    pub long: bool,
    /// If the sequence is a pair of texts, the position at which the second begins.
    pub second_text: Option<usize>,
    /// The tokens before this position are not [pooled](crate::Derived::PoolShares).
    pub first_pooled: usize,
    /// The places of its first rows. The rows after those are text.
    pub places: Vec<Place>,
    /// How far the RoPE positions of that text trail its positions in the cache.
    pub rope_lag: usize,
    /// Which of the model's [adapters](crate::Module::adapters) its rows go through, if any.
    pub adapter: Option<usize>,
}

/// The next rows of an input.
#[derive(Clone, Debug)]
pub struct Feed {
    pub input: InputId,
    pub source: FeedSource,
}

#[derive(Clone, Debug)]
pub enum FeedSource {
    /// Whole rows, one after another.
    Host(Vec<f32>),
    /// The same, for an input of whole words.
    Words(Arc<[u32]>),
    /// Rows that a graph gave when it last ran. They are copied within the device, so that step need not have been
    /// collected.
    Output { output: OutputId, rows: Range<usize> },
}

/// A selected row.
#[derive(Clone, Debug)]
pub struct Output {
    pub row: usize,
    pub want: Want,
}

/// What the host wants to know of a selected row.
#[derive(Clone, Debug)]
pub enum Want {
    Logits,
    /// Only for settings that the program [can sample](crate::Program::can_sample).
    Token(Sampling),
    /// The row is selected for the sake of the graph's other outputs, and gets no result.
    Nothing,
}

/// Snapshots or forks state. The engine shares whole blocks, so only the conformance suite copies one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateCopy {
    Block { pool: usize, from: u32, to: u32 },
    Slot { from: u32, to: u32 },
}

/// A step gives one for each [`Output`] that wants something, and then one for each of its [reads](Batch::reads).
#[derive(Clone, Debug, PartialEq)]
pub enum StepResult {
    Logits(Vec<f32>),
    Token(u32),
    /// The token of a draw that asked for [log-probabilities](Sampling::top_logprobs).
    TokenWithLogprobs {
        token: u32,
        logprob: f32,
        /// The token's place among all of them by likelihood, from one.
        rank: u32,
        /// The likeliest tokens with their log-probabilities, best first. A tie goes to the lower id.
        top: Vec<(u32, f32)>,
    },
    /// No token could be chosen: a logit was not finite, or the mask and the biases allowed none. A
    /// [`Token::Chosen`] that refers to it reads as id 0, and no penalty counts it.
    NoToken,
    /// All the rows of an output, one after another.
    Rows(Vec<f32>),
}

impl StepResult {
    /// The token that was chosen, if one was.
    pub fn token(&self) -> Option<u32> {
        match *self {
            Self::Token(token) | Self::TokenWithLogprobs { token, .. } => Some(token),
            Self::Logits(_) | Self::NoToken | Self::Rows(_) => None,
        }
    }
}

impl Limits {
    /// The most rows that such a value can have.
    pub fn max_rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.rows,
            Rows::Outputs => self.outputs,
            Rows::Sequences => self.spans,
            Rows::Groups(group) => self.rows / group,
        }
    }

    /// The length of the list of [chosen tokens](Token::Chosen). Beside one step's, it has room for those of the small
    /// steps in which a draft is made.
    pub fn chosen_tokens(&self) -> usize {
        self.outputs + BATCH_INVARIANT_ROWS * BATCH_INVARIANT_ROWS
    }

    /// The most rows in a step with [`KernelChoice::Decode`].
    pub fn decode_rows(&self) -> usize {
        self.outputs.max(BATCH_INVARIANT_ROWS).min(self.rows)
    }
}

impl Span {
    /// Where the recurrent state goes after the row at this offset in the span.
    pub fn slot_after(&self, offset: usize) -> u32 {
        let first_draft = self.rows.len() - self.draft_slots.len();
        offset.checked_sub(first_draft).map_or(self.slot, |draft| self.draft_slots[draft])
    }
}

impl Batch {
    /// How many rows such a value has in this step.
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.spans.last().map_or(0, |span| span.rows.end),
            Rows::Outputs => self.outputs.len(),
            Rows::Sequences => self.spans.len(),
            Rows::Groups(group) => self.count(Rows::Tokens) / group,
        }
    }

    /// The settings of each output that wants a token.
    pub fn draws(&self) -> impl Iterator<Item = &Sampling> {
        self.outputs.iter().filter_map(|output| match &output.want {
            Want::Token(sampling) => Some(sampling),
            Want::Logits | Want::Nothing => None,
        })
    }

    /// The span that each row of such a value belongs to, in order.
    pub(crate) fn spans_of(&self, rows: Rows) -> impl Iterator<Item = &Span> {
        let with_token = |row| self.spans.partition_point(|span| span.rows.end <= row);
        (0..self.count(rows)).map(move |row| {
            &self.spans[match rows {
                Rows::Tokens => with_token(row),
                Rows::Outputs => with_token(self.outputs[row].row),
                Rows::Sequences => row,
                Rows::Groups(group) => with_token(row * group),
            }]
        })
    }

    /// Each row's span and position, in order.
    pub fn rows(&self) -> impl Iterator<Item = (&Span, usize)> {
        self.spans.iter().flat_map(|span| {
            let positions = span.position..span.position + span.rows.len();
            positions.map(move |position| (span, position))
        })
    }
}
