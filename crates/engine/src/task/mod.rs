//! The kinds of request that the scheduler serves.
//!
//! Every request is a [`Sequence`] that is queued, chunked and preempted in the same way. Its [`TaskKind`]
//! says only which rows need outputs and what becomes of their results. A new kind of request is a variant
//! here, a file beside this one, and a method of `EngineCore` that queues it.

mod generation;
mod pooling;
mod scoring;

use anyhow::Result;
use celer_core::StepResult;

pub(crate) use self::generation::GenerationTask;
pub(crate) use self::pooling::PoolingTask;
pub(crate) use self::scoring::ScoringTask;
use crate::event::{Event, FinishReason};
use crate::runner::Runner;
use crate::sequence::Sequence;

/// One request, from its arrival until it ends.
pub(crate) struct Task {
    pub(crate) sequence: Sequence,
    pub(crate) kind: TaskKind,
    pub(crate) standing: Standing,
}

pub(crate) enum TaskKind {
    Generation(GenerationTask),
    Scoring(ScoringTask),
    Pooling(PoolingTask),
}

/// What decides how soon a task is admitted.
#[derive(Default)]
pub(crate) struct Standing {
    /// Tasks with the same group are one caller's.
    pub(crate) group: Option<u64>,
    /// Its place in the order of admission. Lower turns go first.
    pub(crate) turn: u64,
    /// How many of its tokens the prefix cache had when it last began to wait.
    pub(crate) cached_tokens: usize,
    /// Shorter prompts may overtake it until their lengths add up to about its own. This is what is left of
    /// that.
    pub(crate) patience: usize,
    /// Whether it has run before, so that its prompt has been counted.
    pub(crate) has_started: bool,
}

impl Task {
    pub(crate) fn new(sequence: Sequence, kind: TaskKind, group: Option<u64>) -> Self {
        Self { sequence, kind, standing: Standing { group, ..Standing::default() } }
    }

    /// How many tokens a waiting task will have to compute, if the prefix cache keeps what it had.
    pub(crate) fn uncached_tokens(&self) -> usize {
        self.sequence.len() - self.standing.cached_tokens
    }

    /// Whether it needs any step beyond those that have been submitted.
    pub(crate) fn needs_steps(&self) -> bool {
        match &self.kind {
            TaskKind::Generation(generation) => generation.needs_steps(&self.sequence),
            TaskKind::Scoring(scoring) => scoring.needs_steps(&self.sequence),
            TaskKind::Pooling(pooling) => pooling.needs_steps(),
        }
    }

    /// The most of its own tokens that it can run in a step that has `outputs` to spare for it.
    pub(crate) fn longest_chunk(&self, outputs: usize) -> usize {
        match &self.kind {
            TaskKind::Generation(_) | TaskKind::Pooling(_) => self.sequence.uncomputed(),
            TaskKind::Scoring(scoring) => scoring.longest_chunk(&self.sequence, outputs),
        }
    }

    /// Adds its next `chunk` tokens to the runner's batch, with the outputs that it needs from them. Returns
    /// whether the host must see the results before it plans another step.
    pub(crate) fn schedule(&mut self, chunk: usize, runner: &mut Runner) -> bool {
        match &mut self.kind {
            TaskKind::Generation(generation) => generation.schedule(&mut self.sequence, chunk, runner),
            TaskKind::Scoring(scoring) => scoring.schedule(&mut self.sequence, chunk, runner),
            TaskKind::Pooling(pooling) => {
                pooling.schedule(&mut self.sequence, chunk, runner);
                false
            }
        }
    }

    /// The task of its request's next text, if there is one and it has not been taken yet.
    pub(crate) fn take_successor(&mut self, runner: &Runner) -> Option<Self> {
        let TaskKind::Pooling(pooling) = &mut self.kind else { return None };
        pooling.take_successor(self.sequence.id, runner)
    }

    /// Its sequence and its generation, if it is that kind of task.
    pub(crate) fn generation(&mut self) -> Option<(&mut Sequence, &mut GenerationTask)> {
        match &mut self.kind {
            TaskKind::Generation(generation) => Some((&mut self.sequence, generation)),
            TaskKind::Scoring(_) | TaskKind::Pooling(_) => None,
        }
    }

    /// Turns the results of its outputs into events, and returns why it has finished, if it has. An error
    /// ends only this task. `scratch` saves an allocation.
    pub(crate) fn deliver(
        &mut self,
        mut results: impl Iterator<Item = StepResult>,
        runner: &mut Runner,
        scratch: &mut Vec<f32>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        let sequence = &mut self.sequence;
        match &mut self.kind {
            TaskKind::Generation(generation) => {
                return generation.deliver(sequence, results, runner, scratch, events);
            }
            TaskKind::Scoring(scoring) => {
                scoring.deliver(sequence, results, events)?;
                if let Some(reply) = scoring.take_reply(sequence, events) {
                    self.kind = TaskKind::Generation(reply);
                }
            }
            TaskKind::Pooling(pooling) => pooling.deliver(sequence, results.next(), events)?,
        }
        Ok((!self.needs_steps()).then_some(FinishReason::Length))
    }

    /// Gives back its state, and drops what it had prepared for its next step.
    pub(crate) fn release(&mut self, runner: &mut Runner) {
        runner.release(&mut self.sequence.lease, &self.sequence.tokens);
        if let TaskKind::Generation(generation) = &mut self.kind {
            generation.drop_draft();
        }
    }
}
