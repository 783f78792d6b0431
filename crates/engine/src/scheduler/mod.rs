//! The scheduler decides which tokens of which sequences make up each step.
//!
//! It does continuous batching: a task joins the running ones as soon as there is room, and leaves as soon as
//! it ends. When memory runs out, a young task is preempted. It gives up its state, waits again and
//! recomputes that state later, so the oldest task always makes progress.
//!
//! This file has the two queues. [`plan`] builds a step from them, and [`results`] hands out what the step
//! gives.

mod admission;
mod budget;
mod drafts;
mod fairness;
mod late_draws;
mod plan;
mod queue;
mod repeatability;
mod results;

use std::ops::Range;
use std::time::Instant;

use self::queue::TaskQueue;
use crate::draft::Drafter;
use crate::event::{RequestId, Stats};
use crate::options::Repeatability;
use crate::runner::Runner;
use crate::task::Task;

pub(crate) struct Scheduler {
    pub(crate) runner: Runner,
    pub(crate) drafter: Option<Drafter>,
    pub(crate) repeatability: Repeatability,
    /// While this is set, sequences whose reply has begun take no part in steps.
    pub(crate) hold_replies: bool,
    /// The counters that only ever grow. The figures of the present load are left at zero.
    pub(crate) totals: Stats,
    /// The tasks that hold state.
    running: TaskQueue,
    /// The tasks that hold none, because they are new or have been preempted.
    waiting: TaskQueue,
    last_turn: u64,
    /// When the results of the last step came.
    last_results: Instant,
    /// Working space for draws on the host.
    scratch: Vec<f32>,
}

/// What must be remembered of a step until its results are back.
#[derive(Default)]
pub(crate) struct ScheduledStep {
    /// The tasks that have rows in the step, in the order of those rows.
    placements: Vec<Placement>,
    /// The host must see this step's results before it plans the next step.
    pub(crate) is_blocking: bool,
    /// The host chooses some of its tokens, so a draft head can't follow it before then.
    has_host_draws: bool,
    /// The placements whose draws still lack their settings. Until they have them, the step can only be started.
    late_draws: Vec<usize>,
}

impl ScheduledStep {
    pub(crate) fn has_late_draws(&self) -> bool {
        !self.late_draws.is_empty()
    }
}

/// One task's part of a step.
struct Placement {
    id: RequestId,
    /// That of its first row.
    position: usize,
    rows: Range<usize>,
    outputs: Range<usize>,
}

impl Scheduler {
    pub(crate) fn new(runner: Runner, repeatability: Repeatability) -> Self {
        Self {
            runner,
            drafter: None,
            repeatability,
            hold_replies: false,
            totals: Stats::default(),
            running: TaskQueue::default(),
            waiting: TaskQueue::default(),
            last_turn: 0,
            last_results: Instant::now(),
            scratch: Vec::new(),
        }
    }

    pub(crate) fn has_tasks(&self) -> bool {
        !self.running.is_empty() || !self.waiting.is_empty()
    }

    /// Whether any running task's reply has begun.
    fn is_streaming(&self) -> bool {
        self.running.iter().any(|task| task.sequence.is_replying())
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            blocks_used: self.runner.blocks_used(),
            blocks_total: self.runner.blocks_total(),
            slots_used: self.runner.slots_used(),
            tower_steps: self.runner.tower_steps(),
            encoded_tiles: self.runner.encoded_tiles(),
            ..self.totals
        }
    }

    /// Queues a new task behind all the others.
    pub(crate) fn enqueue(&mut self, mut task: Task) {
        task.standing.turn = self.next_turn();
        self.wait(task);
    }

    /// Removes every task of a request, and returns whether it had any.
    pub(crate) fn cancel(&mut self, request: RequestId) -> bool {
        let ids = self.running.iter().chain(self.waiting.iter()).map(|task| task.sequence.id);
        let ids = Vec::from_iter(ids.filter(|id| id.whole() == request));
        ids.iter().for_each(|&id| _ = self.remove(id));
        !ids.is_empty()
    }

    /// Takes a task out of its queue and frees its state.
    pub(crate) fn remove(&mut self, id: RequestId) -> Option<Task> {
        let mut task = self.running.remove(id).or_else(|| self.waiting.remove(id))?;
        task.release(&mut self.runner);
        if let (Some(drafter), Some((_, generation))) = (&mut self.drafter, task.generation()) {
            drafter.forget(id, generation.acceptance());
        }
        Some(task)
    }

    /// Takes a running task's state away for the sake of another task.
    fn preempt(&mut self, index: usize) {
        self.requeue(index);
        self.totals.preemptions += 1;
    }

    /// Sends a running task back to wait. It keeps its turn, so it soon starts again.
    fn requeue(&mut self, index: usize) {
        if let Some(task) = self.remove(self.running[index].sequence.id) {
            self.wait(task);
        }
    }

    fn wait(&mut self, mut task: Task) {
        let sequence = &mut task.sequence;
        task.standing.cached_tokens = self.runner.cached_tokens(&mut sequence.lease, &sequence.tokens);
        task.standing.patience = task.uncached_tokens();
        self.waiting.insert(task);
    }

    fn next_turn(&mut self) -> u64 {
        self.last_turn += 1;
        self.last_turn
    }
}
