//! Builds the next step in the runner's batch.

use anyhow::Result;
use celer_core::KernelChoice;

use super::{Placement, ScheduledStep, Scheduler};
use crate::draft::DRAFT_ROWS;

/// How much of a step one task may take.
#[derive(Clone, Copy)]
struct Room {
    rows: usize,
    outputs: usize,
}

impl Scheduler {
    /// Fills the runner's batch, describes it in `step`, and returns whether there is anything to run.
    pub(crate) fn plan(&mut self, step: &mut ScheduledStep) -> Result<bool> {
        step.placements.clear();
        step.has_host_draws = false;
        step.is_blocking = false;

        self.commit_running();
        self.admit_urgent();
        let has_tower_run = self.runner.run_tower()?;
        let was_streaming = self.is_streaming();
        for &choice in self.kernel_choices() {
            self.runner.set_kernel_choice(choice);
            self.fill(step)?;
            if self.runner.batch_rows() > 0 {
                // A first token is not kept waiting behind the launch of another step, unless the pause that
                // this leaves the device would hold up other replies.
                step.is_blocking |= !was_streaming && self.is_streaming();
                return Ok(true);
            }
        }
        if !has_tower_run {
            // Every task may be waiting for tiles that it has only just asked for.
            self.runner.run_tower()?;
        }
        Ok(false)
    }

    /// Fills the batch with the tasks that its kernels suit.
    fn fill(&mut self, step: &mut ScheduledStep) -> Result<()> {
        let budget = self.token_budget();
        let shares = self.share_rows(budget);
        let draft_tokens = self.make_drafts(&shares, step)?;

        let preemptions = self.totals.preemptions;
        self.place_running(budget, shares, draft_tokens, step);
        // After a preemption memory is short, and a newcomer would only cause another.
        if self.totals.preemptions == preemptions && self.runner.kernel_choice() != KernelChoice::Decode {
            self.place_waiting(budget, step);
        }
        Ok(())
    }

    /// Commits what the running tasks have computed, and restarts those that have outgrown their state.
    fn commit_running(&mut self) {
        for index in (0..self.running.len()).rev() {
            let task = &mut self.running[index];
            self.runner.commit(&mut task.sequence.lease, &task.sequence.tokens);
            if !self.runner.is_valid_at(&task.sequence.lease, task.sequence.len()) && task.needs_steps() {
                self.requeue(index);
            }
        }
    }

    /// Places every running task, oldest first. Where memory is short, it preempts one that is not placed
    /// yet.
    fn place_running(
        &mut self,
        budget: usize,
        mut shares: Vec<usize>,
        draft_tokens: usize,
        step: &mut ScheduledStep,
    ) {
        let mut unplaced_shares: usize = shares.iter().sum();
        let mut index = 0;
        while index < self.running.len() {
            // Whatever is not set aside for a later task is this one's, including rows that earlier ones left
            // unused.
            let later_rows = unplaced_shares - shares[index];
            let later_tasks = self.running.len() - index - 1;
            let room = Room {
                rows: budget.saturating_sub(self.runner.batch_rows() + later_rows),
                outputs: self.spare_outputs(later_tasks + draft_tokens),
            };
            if self.place(index, room, step) {
                unplaced_shares -= shares[index];
                index += 1;
            } else {
                let victim = self.fairness().preemption_victim(index);
                self.preempt(victim);
                unplaced_shares -= shares.remove(victim);
            }
        }
    }

    /// Fills what is left of the step with tasks that are waiting.
    fn place_waiting(&mut self, budget: usize, step: &mut ScheduledStep) {
        while self.runner.batch_rows() < budget && self.runner.batch_outputs() < self.runner.limits().outputs
        {
            let rows = budget - self.runner.batch_rows();
            let Some(index) = self.admit_next(rows) else { return };
            self.place(index, Room { rows, outputs: self.spare_outputs(0) }, step);
        }
    }

    /// The outputs that the next task may take, if `promised` of them belong to running tasks. Each waiting
    /// task that has a place to go to is left one as well, so that scoring can't keep it out.
    fn spare_outputs(&self, promised: usize) -> usize {
        let free_places = self.runner.max_sequences() - self.running.len();
        let taken = self.runner.batch_outputs() + promised + self.waiting.len().min(free_places);
        self.runner.limits().outputs.saturating_sub(taken).max(1)
    }

    /// How many tokens a task runs in place of `wanted`, given its pictures. It may be none, or more.
    fn fit_to_tiles(&mut self, index: usize, mut wanted: usize) -> usize {
        // Every other task may still need its one row.
        let promised = self.runner.batch_rows() + self.running.len() + DRAFT_ROWS;
        let lease = &mut self.running[index].sequence.lease;
        if let Some(whole) = lease.tiles.whole_around(lease.computed() + wanted) {
            let fits = promised + whole.end - lease.computed() <= self.runner.limits().rows;
            wanted = (if fits { whole.end } else { whole.start }).saturating_sub(lease.computed());
        }
        self.runner.hold_features(lease, wanted)
    }

    /// Adds the next chunk of a running task to the batch. Returns false if there is no memory for a chunk.
    fn place(&mut self, index: usize, room: Room, step: &mut ScheduledStep) -> bool {
        let limit = self.chunk_limit(&self.running[index].sequence);
        let must_wait = self.must_wait(&self.running[index], room.rows);
        let task = &self.running[index];
        let is_held = self.hold_replies && task.sequence.is_replying();
        if is_held || must_wait || limit == 0 || !task.needs_steps() {
            return true;
        }
        let fewest = if self.runner.needs_whole_texts() { task.sequence.len() } else { 1 };
        let wanted = task.longest_chunk(room.outputs).min(room.rows).min(limit).max(fewest);
        let wanted = self.fit_to_tiles(index, wanted);
        if wanted == 0 {
            return true;
        }
        let task = &mut self.running[index];
        let chunk = self.runner.reserve(&mut task.sequence.lease, wanted);
        if chunk < fewest {
            return false;
        }

        let (id, position) = (task.sequence.id, task.sequence.lease.computed());
        let (first_row, first_output) = (self.runner.batch_rows(), self.runner.batch_outputs());
        step.has_host_draws |= task.schedule(chunk, &mut self.runner);
        step.is_blocking |= step.has_host_draws;
        let outputs = first_output..self.runner.batch_outputs();
        if !outputs.is_empty() && task.generation().is_some_and(|(_, generation)| generation.has_late_draws())
        {
            step.late_draws.push(step.placements.len());
        }
        step.placements.push(Placement { id, position, rows: first_row..self.runner.batch_rows(), outputs });
        true
    }
}
