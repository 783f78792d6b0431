//! Chooses which task starts next and which is preempted, so that no caller can hold the others up.
//!
//! Tasks start in their order of arrival, with two exceptions. A much shorter prompt overtakes a long one.
//! And the tasks of a group count as one caller's: they take turns with other callers, and give up a place to
//! a caller who has fewer.

use std::collections::HashMap;

use super::queue::TaskQueue;
use crate::task::Task;

/// A prompt overtakes one that has more than this many times as much left to compute.
const OVERTAKING_RATIO: usize = 2;

/// A view of the two queues, which answers with indexes into them.
pub(super) struct Fairness<'a> {
    running: &'a TaskQueue,
    waiting: &'a TaskQueue,
    /// The most rows in a step.
    step_rows: usize,
    /// How many tasks each group has running.
    group_sizes: HashMap<u64, usize>,
}

impl<'a> Fairness<'a> {
    pub(super) fn new(running: &'a TaskQueue, waiting: &'a TaskQueue, step_rows: usize) -> Self {
        let mut group_sizes = HashMap::new();
        for group in running.iter().filter_map(|task| task.standing.group) {
            *group_sizes.entry(group).or_default() += 1;
        }
        Self { running, waiting, step_rows, group_sizes }
    }

    /// The waiting task whose turn it is: the earliest of those whose group has the fewest running.
    pub(super) fn next_in_turn(&self) -> Option<usize> {
        let (index, _) =
            self.candidates().min_by_key(|(_, task)| (self.group_size(task), task.standing.turn))?;
        Some(index)
    }

    /// A waiting task that should start at once, rather than when a step has rows left over. `in_turn` is the
    /// answer of [`next_in_turn`](Self::next_in_turn).
    pub(super) fn urgent(&self, in_turn: usize) -> Option<usize> {
        let task = &self.waiting[in_turn];
        if self.owes_place_to(task).is_some() && self.leaves_rows_for(task) {
            return Some(in_turn);
        }
        self.overtaker(task)
    }

    /// A running task that must make way for this waiting one, because its group has at least two more
    /// running. With a difference of one, the two would only swap roles.
    pub(super) fn owes_place_to(&self, waiting: &Task) -> Option<usize> {
        if self.running.is_empty() || waiting.sequence.pending_tokens > 0 {
            return None;
        }
        let victim = self.preemption_victim(0);
        let has_too_many = self.group_size(&self.running[victim]) > self.group_size(waiting) + 1;
        has_too_many.then_some(victim)
    }

    /// The task to preempt among the running ones from `first` on: the youngest of the largest group.
    pub(super) fn preemption_victim(&self, first: usize) -> usize {
        // A task with no group counts as a group of one, and the last of several equal maximums wins.
        let size = |&index: &usize| self.group_size(&self.running[index]).max(1);
        (first..self.running.len()).max_by_key(size).unwrap_or(first)
    }

    /// The shortest waiting prompt, if it is much shorter than one in prefill or than the one whose turn it
    /// is.
    fn overtaker(&self, in_turn: &Task) -> Option<usize> {
        let longest_running = self.running.iter().map(|task| task.sequence.uncomputed()).max().unwrap_or(0);
        let longest = longest_running.max(in_turn.standing.patience);
        let in_turn_group_size = self.group_size(in_turn);
        let eligible = self.candidates().filter(|(_, task)| {
            task.uncached_tokens() * OVERTAKING_RATIO < longest && self.group_size(task) <= in_turn_group_size
        });
        let (index, shortest) = eligible.min_by_key(|(_, task)| task.uncached_tokens())?;
        self.leaves_rows_for(shortest).then_some(index)
    }

    /// Whether the running prompts that this one would not overtake leave it any rows of a step.
    fn leaves_rows_for(&self, waiting: &Task) -> bool {
        let not_overtaken = 2..=waiting.uncached_tokens() * OVERTAKING_RATIO;
        let uncomputed = self.running.iter().map(|task| task.sequence.uncomputed());
        let rows_ahead: usize = uncomputed.filter(|tokens| not_overtaken.contains(tokens)).sum();
        rows_ahead < self.step_rows
    }

    /// The waiting tasks with their indexes, without those whose prompt a running task is about to put in the
    /// prefix cache. Requests with the same prompt often arrive together, and it need be computed only once.
    fn candidates(&self) -> impl Iterator<Item = (usize, &'a Task)> {
        let leases = self.running.iter().map(|task| &task.sequence.lease);
        let suppliers: Vec<_> = leases.filter(|lease| lease.will_publish()).collect();
        self.waiting.iter().enumerate().filter(move |(_, task)| {
            let is_supplied = suppliers.iter().any(|supplier| supplier.will_supply(&task.sequence.lease));
            !is_supplied
        })
    }

    /// How many tasks of this task's group are running. That is zero if it has no group.
    fn group_size(&self, task: &Task) -> usize {
        let Some(group) = task.standing.group else { return 0 };
        self.group_sizes.get(&group).copied().unwrap_or(0)
    }
}
