//! Decides which sequences get drafts and how long, and has the drafter make them.

use anyhow::Result;
use celer_core::{KernelChoice, Token};

use super::{Placement, ScheduledStep, Scheduler};
use crate::draft::{DRAFT_ROWS, DraftRequest, DraftSource, Drafter, Drafting, Followed};
use crate::task::{Task, TaskKind};

impl Scheduler {
    /// The most draft tokens for each sequence in the step that is being planned.
    pub(super) fn draft_tokens_each(&self) -> usize {
        let can_draft = self.drafter.is_some() && self.runner.kernel_choice() != KernelChoice::Prefill;
        if can_draft { self.spare_rows_each() } else { 0 }
    }

    /// Under load that is none, because the spare rows that make checking a draft cheap are gone.
    fn spare_rows_each(&self) -> usize {
        (self.runner.max_draft_rows() / self.load()).saturating_sub(1)
    }

    /// The sequences that may share the next step. The tasks that wait may yet join it.
    fn load(&self) -> usize {
        (self.running.len() + self.waiting.len()).clamp(1, self.runner.limits().spans)
    }

    /// Gets the drafts of all the sequences that are decoding, within their shares of rows. Returns how many tokens they
    /// have.
    pub(super) fn make_drafts(&mut self, shares: &[usize], step: &mut ScheduledStep) -> Result<usize> {
        let tokens_each = self.draft_tokens_each();
        if tokens_each == 0 || self.hold_replies {
            return Ok(0);
        }
        let most = Vec::from_iter(shares.iter().map(|share| tokens_each.min(share - 1)));
        self.ask_proposer(&most, step)?;
        self.ask_head(&most)?;

        let generations = self.running.iter_mut().filter_map(Task::generation);
        let draft_tokens = generations.map(|(_, generation)| generation.draft_tokens()).sum();
        // Only the results can say where the next step starts.
        step.is_blocking |= draft_tokens > 0;
        Ok(draft_tokens)
    }

    /// `most` has the longest draft for each running task.
    fn ask_proposer(&mut self, most: &[usize], step: &mut ScheduledStep) -> Result<()> {
        let load = self.load();
        let Some(drafter @ Drafter { source: DraftSource::Proposer(_), .. }) = &mut self.drafter else {
            return Ok(());
        };
        let (Some(pace), DraftSource::Proposer(proposer)) = (drafter.next_pace(load), &mut drafter.source)
        else {
            return Ok(());
        };
        let mut requests = Vec::new();
        for (task, &most) in self.running.iter_mut().zip(most) {
            let Some((sequence, generation)) =
                task.generation().filter(|(sequence, _)| sequence.is_decoding())
            else {
                continue;
            };
            let wanted = generation.acceptance().next_draft_length(pace).min(most);
            let max_tokens = generation.room_for_draft(sequence, wanted, &self.runner);
            if max_tokens == 0 || !proposer.is_promising(sequence.id, &sequence.tokens) {
                continue;
            }
            // A proposer needs the last token. If that is still pending, the engine stops running ahead now, so that the
            // next step can have a draft.
            step.is_blocking = true;
            if sequence.pending_tokens == 0 {
                generation.acceptance().start_draft();
                let (sampler, draft) = generation.open_draft();
                requests.push(DraftRequest {
                    id: sequence.id,
                    tokens: &sequence.tokens,
                    sampler,
                    max_tokens,
                    draft,
                });
            }
        }
        proposer.propose(&mut requests)
    }

    /// Has a head finish the drafts that it started when it [followed](Self::follow) the last step.
    fn ask_head(&mut self, most: &[usize]) -> Result<()> {
        let Some(Drafter { source: DraftSource::Head(head), .. }) = &mut self.drafter else { return Ok(()) };
        let mut drafts = Vec::new();
        for (task, &most) in self.running.iter_mut().zip(most) {
            let Some((sequence, generation)) = task.generation() else { continue };
            let start = head.start_for(sequence.id, sequence.lease.computed());
            let Some(mut start) = start.filter(|_| sequence.is_decoding() && sequence.pending_tokens == 0)
            else {
                continue;
            };
            let room = generation.room_for_draft(sequence, start.length.min(most), &self.runner);
            start.length = self.runner.reserve_draft(&mut sequence.lease, room);
            if start.length > 0 {
                let (sampler, draft) = generation.open_draft();
                drafts.push(Drafting { start, lease: &sequence.lease, sampler, draft });
            }
        }
        head.finish_drafts(drafts, &mut self.runner)
    }

    /// Whether a head follows a step as soon as that is submitted, and not once its results are known. That keeps a
    /// device busy, but takes it through rows that may turn out to be rejected.
    pub(super) fn follows_at_once(&self, step: &ScheduledStep) -> bool {
        self.runner.is_asynchronous() && !step.has_host_draws
    }

    /// Call it once a step has been submitted.
    pub(crate) fn follow_submitted(&mut self, step: &mut ScheduledStep) -> Result<()> {
        if self.follows_at_once(step) { self.follow(step) } else { Ok(()) }
    }

    /// Has a draft head follow a step, and start the drafts for the next.
    pub(super) fn follow(&mut self, step: &mut ScheduledStep) -> Result<()> {
        if !matches!(self.drafter, Some(Drafter { source: DraftSource::Head(_), .. })) {
            return Ok(());
        }
        let lengths = self.next_draft_lengths(step);
        step.is_blocking |= lengths.iter().any(|&length| length > 0);

        let has_results = !self.follows_at_once(step);
        let mut followed = Vec::new();
        for (placement, length) in step.placements.iter().zip(lengths) {
            let task = self.running.get(placement.id);
            followed.extend(task.and_then(|task| rows_to_follow(task, placement, length, has_results)));
        }
        match &mut self.drafter {
            Some(Drafter { source: DraftSource::Head(head), .. }) => head.follow(&followed, &mut self.runner),
            _ => Ok(()),
        }
    }

    /// For each of a step's placements, how long a draft should follow the tokens that it gives.
    fn next_draft_lengths(&mut self, step: &ScheduledStep) -> Vec<usize> {
        let (most, load) = (self.spare_rows_each(), self.load());
        let pace = self.drafter.as_mut().filter(|_| most > 0).and_then(|drafter| drafter.next_pace(load));
        let mut free_rows = DRAFT_ROWS;
        let mut length_after = |placement: &Placement| {
            let pace = pace.filter(|_| (1..=free_rows).contains(&placement.outputs.len()))?;
            let (sequence, generation) = self.running.find(placement.id)?.generation()?;
            let wanted = generation.acceptance().next_draft_length(pace).min(most);
            let length = generation.room_for_draft(sequence, wanted, &self.runner);
            if length > 0 {
                generation.acceptance().start_draft();
                free_rows -= placement.outputs.len();
            }
            Some(length)
        };
        step.placements.iter().map(|placement| length_after(placement).unwrap_or(0)).collect()
    }
}

/// The rows of a task that a head should read, which are those that are not known to have been rejected.
fn rows_to_follow<'a>(
    task: &'a Task,
    placement: &Placement,
    draft_length: usize,
    has_results: bool,
) -> Option<Followed<'a>> {
    let TaskKind::Generation(generation) = &task.kind else { return None };
    let sequence = &task.sequence;
    let positions = placement.position..sequence.lease.computed();
    // The outputs are for the placement's last rows.
    let first_drawn = placement.position + placement.rows.len() - placement.outputs.len();
    let output_at = |position: usize| placement.outputs.start + position.saturating_sub(first_drawn);
    let next_token = |position: usize| match sequence.tokens.get(position + 1) {
        Some(&token) => Token::Id(token),
        None => Token::Chosen(output_at(position)),
    };
    let starts = match (draft_length, has_results) {
        (0, _) => 0,
        (_, true) => positions.len().min(1),
        (_, false) => placement.outputs.len(),
    };
    Some(Followed {
        id: sequence.id,
        lease: &sequence.lease,
        sampler: generation.sampler(),
        position: placement.position,
        first_row: placement.rows.start,
        starts,
        first_output: output_at(positions.end - starts),
        next_tokens: positions.map(next_token).collect(),
        draft_length,
    })
}
