//! Moves waiting tasks to the running ones, in the order that [`Fairness`] chooses.

use celer_core::BLOCK_TOKENS;

use super::Scheduler;
use super::fairness::Fairness;
use crate::task::Task;

impl Scheduler {
    pub(super) fn fairness(&self) -> Fairness<'_> {
        Fairness::new(&self.running, &self.waiting, self.runner.step_rows())
    }

    /// Starts the tasks that should not have to wait for a step to have rows left over.
    pub(super) fn admit_urgent(&mut self) {
        // None of these starts again in this step, so two tasks can't take each other's place for ever.
        let mut displaced = Vec::new();
        // A whole text must not start before a step has room for all of it.
        while !self.waiting.is_empty() && !self.runner.needs_whole_texts() {
            let fairness = self.fairness();
            let Some(in_turn) = fairness.next_in_turn() else { return };
            let Some(urgent) = fairness.urgent(in_turn) else { return };
            if displaced.contains(&self.waiting[urgent].sequence.id) {
                return;
            }
            let victim = fairness.owes_place_to(&self.waiting[urgent]);
            if self.start_ahead_of(urgent, in_turn) {
                continue;
            }
            let Some(victim) = victim else { return };
            displaced.push(self.running[victim].sequence.id);
            self.preempt(victim);
        }
    }

    /// Starts the task whose turn it is, if there is room, and returns its index among the running ones.
    pub(super) fn admit_next(&mut self, rows_left: usize) -> Option<usize> {
        if self.waiting.is_empty() {
            return None;
        }
        let in_turn = self.fairness().next_in_turn()?;
        if self.must_wait(&self.waiting[in_turn], rows_left) { None } else { self.start(in_turn) }
    }

    /// Whether a task is a whole text that does not fit these rows. An empty step takes any text.
    pub(super) fn must_wait(&self, task: &Task, rows_left: usize) -> bool {
        self.runner.needs_whole_texts() && self.runner.batch_rows() > 0 && task.sequence.len() > rows_left
    }

    /// Starts an urgent task, at the cost of some of the patience of the task whose turn it is. Returns false
    /// if there is no room for it.
    fn start_ahead_of(&mut self, urgent: usize, in_turn: usize) -> bool {
        let length = self.waiting[urgent].uncached_tokens();
        let in_turn_id = self.waiting[in_turn].sequence.id;
        let Some(started) = self.start(urgent) else { return false };
        // Older tasks are placed first, and would take the blocks that were freed for this one.
        self.runner.reserve(&mut self.running[started].sequence.lease, length.min(BLOCK_TOKENS));
        if let Some(overtaken) = self.waiting.find(in_turn_id) {
            overtaken.standing.patience = overtaken.standing.patience.saturating_sub(length);
        }
        true
    }

    /// Moves a waiting task to the running ones if there is room, and returns its index there.
    fn start(&mut self, index: usize) -> Option<usize> {
        let sequence = &mut self.waiting[index].sequence;
        // A preempted sequence can't be recomputed until the host has seen its last token.
        if self.running.len() >= self.runner.max_sequences() || sequence.pending_tokens > 0 {
            return None;
        }
        if !self.runner.admit(&mut sequence.lease, &sequence.tokens) {
            return None;
        }

        let id = sequence.id;
        let mut task = self.waiting.remove(id)?;
        if !task.standing.has_started {
            task.standing.has_started = true;
            let usage = &mut task.sequence.usage;
            usage.cached_tokens = task.sequence.lease.computed();
            self.totals.prompt_tokens += usage.prompt_tokens as u64;
            self.totals.cached_tokens += usage.cached_tokens as u64;
        }
        if let Some(successor) = task.take_successor(&self.runner) {
            self.enqueue(successor);
        }
        if let Some(group) = task.standing.group {
            self.send_to_back(group);
        }
        Some(self.running.insert(task))
    }

    /// Puts the waiting tasks of a group behind all others, because the group has had its turn.
    fn send_to_back(&mut self, group: u64) {
        let turn = self.next_turn();
        for task in self.waiting.iter_mut() {
            if task.standing.group == Some(group) {
                task.standing.turn = turn;
            }
        }
    }
}
