//! The runner: one program, the memory that holds its state, and the batch that it will run next.
//!
//! Everything that needs a forward pass goes through a [`Runner`], in the same four moves:
//!
//! 1. [`admit`](Runner::admit) starts a sequence's [`Lease`], from the prefix cache if it can.
//! 2. [`reserve`](Runner::reserve) finds room for the sequence's next tokens. If they stand for a picture,
//!    [`hold_features`](Runner::hold_features) must have allowed them.
//! 3. [`feed`](Runner::feed) adds those tokens to the batch, and [`add_output`](Runner::add_output) asks for
//!    a result at one of their rows.
//! 4. [`submit`](Runner::submit) starts the batch, and [`collect`](Runner::collect) waits for its results.
//!
//! The runner decides nothing. Which sequences run, and with how many tokens, is up to its owner.

mod block_allocator;
mod feature_store;
mod lease;
mod leasing;
mod paged;
mod prefix;
mod recurrent;
mod snapshots;
mod steps;
mod tiles;
mod tower;

use std::ops::Range;

use anyhow::{Result, ensure};
use celer_core::{
    Batch, KernelChoice, Limits, MAX_ADJUSTED_TOKENS, Output, Program, Sampling, Span, StepResult, Token,
    Want,
};

use self::block_allocator::BlockAllocator;
pub(crate) use self::lease::Lease;
use self::paged::PagedCache;
use self::prefix::BlockHasher;
use self::steps::Steps;
pub(crate) use self::tiles::PromptTiles;
use self::tower::TowerRunner;
use crate::draft::DRAFT_ROWS;
use crate::options::{Options, Pooled, Repeatability, VisionOptions};

pub(crate) struct Runner {
    pub(crate) steps: Steps,
    limits: Limits,
    vocab: usize,
    is_asynchronous: bool,
    repeatability: Repeatability,
    pooled: Option<Pooled>,
    tower: Option<TowerRunner>,

    /// The KV cache, with one entry for each of the model's pools.
    paged: Vec<PagedCache>,
    /// The slots of recurrent state, if the model has any.
    slots: Option<BlockAllocator>,
    /// This is `None` if the prefix cache is off.
    hasher: Option<BlockHasher>,
    /// The length past which the model treats every position of a sequence differently, as LongRoPE does.
    short_limit: Option<usize>,

    /// The step that is being built.
    batch: Batch,
    /// The adjusted tokens of all its draws.
    adjusted_tokens: usize,
    /// The step that has been started and waits for its masks. It is empty at other times.
    started: Batch,
    /// The spans of earlier batches, which are kept so that their block tables need no new allocations.
    spare_spans: Vec<Span>,
}

impl Runner {
    pub(crate) fn new(program: Box<dyn Program>, options: &Options) -> Result<Self> {
        let states = &options.states;
        let mut limits = options.limits.clone();
        let is_recurrent = !states.recurrent.is_empty();
        ensure!(limits.rows.min(limits.outputs).min(limits.spans) > 0, "a step must have room for one token");
        ensure!(limits.blocks.len() == states.pools.len(), "the limits need a block count for each pool");
        ensure!(!is_recurrent || limits.slots > 0, "a recurrent model needs at least one slot");

        let whole_tokens = options.vision.as_ref().map_or(0, |options| options.vision.whole_tokens());
        // Its snapshots would end a step among the tokens that see each other.
        ensure!(
            !is_recurrent || whole_tokens == 0,
            "a recurrent model can't read a picture in both directions"
        );
        let tower_kernels = match options.repeatability {
            Repeatability::Deterministic => KernelChoice::Prefill,
            Repeatability::Inherent | Repeatability::WhenAlone => KernelChoice::BySize,
        };

        let mut paged = Vec::new();
        for (pool, &blocks) in states.pools.iter().zip(&limits.blocks) {
            let cache = PagedCache::new(blocks, pool.window, whole_tokens);
            // A sequence that runs alone must always fit, or preempting the others would not help it.
            limits.context = limits.context.min(cache.longest_sequence());
            paged.push(cache);
        }
        Ok(Self {
            steps: Steps::new(program, limits.chosen_tokens()),
            is_asynchronous: options.asynchronous,
            vocab: options.vocab,
            repeatability: options.repeatability,
            pooled: options.pooled,
            tower: options.vision.clone().map(|vision| TowerRunner::new(vision, tower_kernels)),
            paged,
            slots: is_recurrent.then(|| BlockAllocator::new(limits.slots)),
            hasher: options.prefix_cache.then(BlockHasher::default),
            short_limit: states.short_limit,
            limits,
            batch: Batch::default(),
            adjusted_tokens: 0,
            started: Batch::default(),
            spare_spans: Vec::new(),
        })
    }

    /// The program's limits, with the context cut down to what the KV cache can hold.
    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn vocab(&self) -> usize {
        self.vocab
    }

    /// Whether the model gives logits, rather than a vector for each text.
    pub(crate) fn gives_logits(&self) -> bool {
        self.pooled.is_none()
    }

    pub(crate) fn needs_whole_texts(&self) -> bool {
        self.pooled.is_some_and(|pooled| pooled.needs_whole_texts)
    }

    /// The rows in a full step. Only a whole text that runs alone, or a tile that can't be cut, may take it past that.
    pub(crate) fn step_rows(&self) -> usize {
        let extra =
            self.vision().map_or(0, |options| VisionOptions::extra_rows(&options.vision, self.limits.spans));
        self.pooled.map_or(usize::MAX, |pooled| pooled.step_rows).min(self.limits.rows - extra)
    }

    /// Whether the device runs a step while the host goes on.
    pub(crate) fn is_asynchronous(&self) -> bool {
        self.is_asynchronous
    }

    /// Whether the program can make these draws itself in this batch. If it can't, the host must ask for the
    /// logits.
    pub(crate) fn can_sample(&self, draws: &[Sampling]) -> bool {
        self.adjusted_tokens + draws.iter().map(room_for_adjustments).sum::<usize>() <= MAX_ADJUSTED_TOKENS
            && draws.iter().all(|sampling| self.steps.program().can_sample(sampling))
    }

    /// The most sequences in a step, such that each can have a row and an output.
    pub(crate) fn max_sequences(&self) -> usize {
        self.limits.spans.min(self.limits.outputs).min(self.limits.rows)
    }

    /// The most rows in a step that has draft tokens. Each needs an output, and a slot if there is recurrent state.
    pub(crate) fn max_draft_rows(&self) -> usize {
        let slots = self.slots.as_ref().map_or(usize::MAX, BlockAllocator::capacity);
        DRAFT_ROWS.min(self.limits.outputs).min(slots)
    }

    /// How the batch's kernels are chosen. It stays as it is from one batch to the next.
    pub(crate) fn kernel_choice(&self) -> KernelChoice {
        self.batch.kernel_choice
    }

    pub(crate) fn set_kernel_choice(&mut self, choice: KernelChoice) {
        self.batch.kernel_choice = choice;
    }

    /// The rows in the batch so far.
    pub(crate) fn batch_rows(&self) -> usize {
        self.batch.tokens.len()
    }

    /// The outputs in the batch so far.
    pub(crate) fn batch_outputs(&self) -> usize {
        self.batch.outputs.len()
    }

    /// Adds a sequence's next tokens to the batch and returns their rows. Room for them must have been
    /// reserved.
    pub(crate) fn feed(&mut self, lease: &mut Lease, tokens: impl Iterator<Item = Token>) -> Range<usize> {
        let first_row = self.batch.tokens.len();
        self.batch.tokens.extend(tokens);
        let rows = first_row..self.batch.tokens.len();

        let mut span = self.spare_spans.pop().unwrap_or_default();
        lease.describe(&mut span, rows.clone(), lease.computed);
        self.batch.spans.push(span);
        self.place_rows(lease);

        lease.computed += rows.len();
        rows
    }

    /// Says where the parts of the sequence that was just fed begin.
    pub(crate) fn mark_text(&mut self, second_text: Option<usize>, first_pooled: usize) {
        if let Some(span) = self.batch.spans.last_mut() {
            span.second_text = second_text;
            span.first_pooled = first_pooled;
        }
    }

    /// Adds tokens that may be [rewound](Self::rewind) to those that were just fed. Room for them must have been
    /// [reserved](Self::reserve_draft).
    pub(crate) fn feed_draft(&mut self, lease: &mut Lease, draft: &[Token]) {
        let Some(span) = self.batch.spans.last_mut() else { return };
        if let (Some(slots), Some(state)) = (&mut self.slots, &mut lease.recurrent) {
            let positions = lease.computed..lease.computed + draft.len();
            span.draft_slots.extend(positions.filter_map(|position| state.move_on(position, slots)));
        }
        self.batch.tokens.extend(draft);
        span.rows.end += draft.len();
        lease.computed += draft.len();
    }

    /// Asks for a result at one row of the batch. Results come back in the order of these calls.
    pub(crate) fn add_output(&mut self, row: usize, want: Want) {
        if let Want::Token(sampling) = &want {
            self.adjusted_tokens += room_for_adjustments(sampling);
        }
        self.batch.outputs.push(Output { row, want });
    }

    /// Starts the batch, which must have a token, and begins an empty one.
    pub(crate) fn submit(&mut self) -> Result<()> {
        self.close_batch();
        self.submit_started()
    }

    /// Lets the batch run up to its draws, and begins an empty one. The step is not submitted until
    /// [`submit_started`](Self::submit_started), which must come before any other.
    pub(crate) fn start_without_masks(&mut self) -> Result<()> {
        self.close_batch();
        self.steps.start_without_masks(&self.started)
    }

    fn close_batch(&mut self) {
        std::mem::swap(&mut self.batch, &mut self.started);
        self.batch.kernel_choice = self.started.kernel_choice;
        let has_outputs = !self.started.outputs.is_empty();
        self.started.reads = Vec::from_iter(self.pooled.filter(|_| has_outputs).map(|pooled| pooled.output));
        self.adjusted_tokens = 0;
    }

    /// Gives an output of the started step its final settings, unless the host is to make that draw.
    pub(crate) fn set_started_draw(&mut self, output: usize, settings: Sampling) {
        if let Want::Token(sampling) = &mut self.started.outputs[output].want {
            *sampling = settings;
        }
    }

    pub(crate) fn submit_started(&mut self) -> Result<()> {
        self.steps.submit(&self.started)?;
        self.started.copies.clear();
        self.started.tokens.clear();
        self.started.outputs.clear();
        self.spare_spans.append(&mut self.started.spans);
        Ok(())
    }

    /// Waits for the oldest submitted step, and returns a result for each of its outputs.
    pub(crate) fn collect(&mut self) -> Result<Vec<StepResult>> {
        self.steps.collect()
    }
}

/// The tokens that a draw adjusts, with those that may yet join them if its settings are [given late](Runner::set_started_draw).
fn room_for_adjustments(sampling: &Sampling) -> usize {
    sampling.adjustments.as_ref().map_or(0, |adjustments| adjustments.tokens().len() + DRAFT_ROWS)
}
