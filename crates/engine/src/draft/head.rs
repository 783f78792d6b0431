//! Drafts with a [draft head](celer_core::DraftHead), whose graphs run in the model's own program.
//!
//! After each of the model's steps, the head *follows* it: it reads the same rows, and so keeps its own KV cache
//! whole. If a sequence is to have a draft, the head also draws that draft's first token, for every row at which the
//! model's check might end. So the device has work while the host learns which row that is:
//!
//! ```text
//!   device   │ model checks a draft │ head follows │ head │ head │ model checks a draft │
//!   host                            │ reads results, and plans   │
//! ```
//!
//! States, tokens and drafts pass from each of those steps to the next on the device.

use anyhow::Result;
use celer_core::{
    Batch, DraftHead, Feed, FeedSource, GraphId, InputId, KernelChoice, Output, OutputId, Rows, Sampling,
    Span, StepResult, Token, Want,
};

use super::DRAFT_ROWS;
use crate::event::RequestId;
use crate::runner::{Lease, Runner};
use crate::sampling::{Sampler, all_finite, draw};

pub(crate) struct HeadDrafter {
    head: DraftHead,
    /// What the head's first graph gave when it last ran.
    starts: Vec<Start>,
    /// Working space for draws on the host.
    scratch: Vec<f32>,
}

/// The first token of the draft that a sequence gets if `position` turns out to be that of its last computed token.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    id: RequestId,
    position: usize,
    /// How long the draft was meant to be.
    pub(crate) length: usize,
    token: Token,
    /// The row of the head's state.
    row: usize,
}

/// One sequence's rows in the model's last step.
pub(crate) struct Followed<'a> {
    pub(crate) id: RequestId,
    pub(crate) lease: &'a Lease,
    pub(crate) sampler: &'a Sampler,
    pub(crate) position: usize,
    pub(crate) first_row: usize,
    /// The token after each row.
    pub(crate) next_tokens: Vec<Token>,
    /// This many of the last rows may each start a draft. They are the step's outputs from `first_output` on.
    pub(crate) starts: usize,
    pub(crate) first_output: usize,
    pub(crate) draft_length: usize,
}

/// One sequence's draft while it grows.
pub(crate) struct Drafting<'a> {
    pub(crate) start: Start,
    pub(crate) lease: &'a Lease,
    pub(crate) sampler: &'a Sampler,
    /// Where the draft tokens go. It starts empty.
    pub(crate) draft: &'a mut Vec<Token>,
}

impl HeadDrafter {
    pub(super) fn new(head: DraftHead) -> Self {
        Self { head, starts: Vec::new(), scratch: Vec::new() }
    }

    /// Follows the model's last step, before it runs another.
    pub(crate) fn follow(&mut self, sequences: &[Followed], runner: &mut Runner) -> Result<()> {
        self.fill_cache(sequences, runner)?;
        self.start_drafts(sequences, runner)
    }

    /// Takes the rows that start no draft only as far as the head's cache.
    fn fill_cache(&self, sequences: &[Followed], runner: &mut Runner) -> Result<()> {
        let Some(graph) = self.head.cache else { return Ok(()) };
        let mut step = HeadStep::new(graph, &self.head.model_states, runner.kernel_choice());
        for sequence in sequences {
            let tokens = &sequence.next_tokens[..sequence.next_tokens.len() - sequence.starts];
            step.add(sequence.lease, sequence.position, tokens, sequence.first_row);
        }
        if step.batch.tokens.is_empty() { Ok(()) } else { runner.steps.submit(&step.batch) }
    }

    fn start_drafts(&mut self, sequences: &[Followed], runner: &mut Runner) -> Result<()> {
        let mut step = HeadStep::new(self.head.first, &self.head.model_states, draft_kernels(runner));
        let mut rows = Vec::new();
        for sequence in sequences {
            let skipped = sequence.next_tokens.len() - sequence.starts;
            let state_row = match self.head.model_rows {
                Rows::Tokens => sequence.first_row + skipped,
                _ => sequence.first_output,
            };
            let first_position = sequence.position + skipped;
            step.add(sequence.lease, first_position, &sequence.next_tokens[skipped..], state_row);
            rows.extend(
                (first_position..first_position + sequence.starts).map(|position| (sequence, position)),
            );
        }
        if rows.is_empty() {
            return Ok(());
        }

        let draws = rows.iter().map(|(sequence, position)| sequence.sampler.head_sampling(position + 2));
        let tokens = step.run(draws.collect(), 0, runner, &mut self.scratch)?;
        self.starts.clear();
        for (row, ((sequence, position), token)) in rows.into_iter().zip(tokens).enumerate() {
            self.starts.push(Start { id: sequence.id, position, length: sequence.draft_length, token, row });
        }
        Ok(())
    }

    /// The start of a draft for a sequence that has computed this many tokens, if the head has made one.
    pub(crate) fn start_for(&self, id: RequestId, computed: usize) -> Option<Start> {
        self.starts.iter().find(|start| start.id == id && start.position + 1 == computed).copied()
    }

    /// Makes each draft as long as its start says. The blocks for that must have been reserved.
    pub(crate) fn finish_drafts(&mut self, mut drafts: Vec<Drafting>, runner: &mut Runner) -> Result<()> {
        for drafting in &mut drafts {
            drafting.draft.push(drafting.start.token);
        }
        let mut states_from = self.head.first;
        for drafted in 1.. {
            drafts.retain(|drafting| drafting.start.length > drafted);
            if drafts.is_empty() {
                break;
            }
            let own_state = [OutputId { graph: states_from, index: 0 }];
            let mut step = HeadStep::new(self.head.next, &own_state, draft_kernels(runner));
            let moved = if self.head.cache.is_some() { drafted } else { 0 };
            let mut draws = Vec::new();
            for Drafting { start, lease, sampler, draft } in &drafts {
                step.add(lease, start.position + moved, &draft[drafted - 1..], start.row);
                draws.push(sampler.head_sampling(start.position + 2 + drafted));
            }
            let tokens = step.run(draws, drafted, runner, &mut self.scratch)?;
            for (row, (drafting, token)) in drafts.iter_mut().zip(tokens).enumerate() {
                drafting.draft.push(token);
                drafting.start.row = row;
            }
            states_from = self.head.next;
        }
        Ok(())
    }
}

/// A deterministic plan has no kernels that are chosen by size.
fn draft_kernels(runner: &Runner) -> KernelChoice {
    if runner.kernel_choice() == KernelChoice::BySize { KernelChoice::BySize } else { KernelChoice::Decode }
}

/// One step of one of the head's graphs, while it is being built.
struct HeadStep<'a> {
    batch: Batch,
    /// The output that feeds each of the graph's inputs.
    states: &'a [OutputId],
}

impl<'a> HeadStep<'a> {
    fn new(graph: GraphId, states: &'a [OutputId], kernel_choice: KernelChoice) -> Self {
        Self { batch: Batch { graph, kernel_choice, ..Batch::default() }, states }
    }

    /// Adds a row for each token, from `position` on. Their states are the rows from `state_row` on.
    fn add(&mut self, lease: &Lease, position: usize, tokens: &[Token], state_row: usize) {
        if tokens.is_empty() {
            return;
        }
        let first_row = self.batch.tokens.len();
        self.batch.tokens.extend(tokens);
        let mut span = Span::default();
        lease.describe(&mut span, first_row..first_row + tokens.len(), position);
        self.batch.spans.push(span);

        // Each feed is a copy, so neighbouring sequences share one.
        let mut is_joined = false;
        for feed in self.batch.feeds.iter_mut().rev().take(self.states.len()) {
            if let FeedSource::Output { rows, .. } = &mut feed.source
                && rows.end == state_row
            {
                rows.end += tokens.len();
                is_joined = true;
            }
        }
        if !is_joined {
            self.batch.feeds.extend(self.states.iter().enumerate().map(|(index, &output)| Feed {
                input: InputId { graph: self.batch.graph, index },
                source: FeedSource::Output { output, rows: state_row..state_row + tokens.len() },
            }));
        }
    }

    /// Submits the step with a draw for each row, and returns their tokens. It waits for them only if the device can't
    /// draw. `drafted` counts each draft's earlier tokens, whose places in the list of chosen tokens it leaves alone.
    fn run(
        mut self,
        draws: Vec<Sampling>,
        drafted: usize,
        runner: &mut Runner,
        scratch: &mut Vec<f32>,
    ) -> Result<Vec<Token>> {
        let is_on_device = runner.can_sample(&draws);
        let first_chosen = runner.limits().outputs + drafted * DRAFT_ROWS;
        self.batch.first_chosen = first_chosen;
        for (row, sampling) in draws.iter().enumerate() {
            let want = if is_on_device { Want::Token(sampling.clone()) } else { Want::Logits };
            self.batch.outputs.push(Output { row, want });
        }
        runner.steps.submit(&self.batch)?;
        if is_on_device {
            return Ok((first_chosen..first_chosen + draws.len()).map(Token::Chosen).collect());
        }

        let draw_on_host = |(result, sampling)| match result {
            StepResult::Logits(mut logits) if all_finite(&logits) => draw(&mut logits, sampling, scratch),
            _ => None,
        };
        // A head that fails to give a token costs only a wrong draft.
        let tokens = runner.steps.collect_all()?.into_iter().zip(&draws).map(draw_on_host);
        Ok(tokens.map(|token| Token::Id(token.unwrap_or(0))).collect())
    }
}
