//! Hands the results of a step to its tasks, and retires those that end.

use std::time::Instant;

use anyhow::Result;
use celer_core::StepResult;

use super::{ScheduledStep, Scheduler};
use crate::draft::DecodeStep;
use crate::event::{Event, RequestId, Update};

impl Scheduler {
    /// Turns a step's results into events.
    pub(crate) fn deliver(
        &mut self,
        step: &mut ScheduledStep,
        results: Vec<StepResult>,
        events: &mut Vec<Event>,
    ) -> Result<()> {
        self.record_time(step);
        let mut results = results.into_iter();
        let mut ended = Vec::new();
        for placement in step.placements.iter().filter(|placement| !placement.outputs.is_empty()) {
            let mut own_results = results.by_ref().take(placement.outputs.len());
            if self.deliver_to(placement.id, &mut own_results, events) {
                ended.push(placement.id);
            }
            // A task leaves results unread when it rejects a draft token or ends.
            own_results.for_each(drop);
        }
        // A task that has ended is followed too, since its blocks go to the prefix cache.
        if !self.follows_at_once(step) {
            self.follow(step)?;
        }
        for id in ended {
            self.remove(id);
        }
        Ok(())
    }

    /// Tells a drafter that measures its cost how long a step took.
    fn record_time(&mut self, step: &ScheduledStep) {
        let Some(cost) = self.drafter.as_mut().and_then(|drafter| drafter.measured_cost.as_mut()) else {
            return;
        };
        let now = Instant::now();
        let only_decodes =
            step.placements.iter().all(|placement| placement.rows.len() == placement.outputs.len());
        let (sequences, rows) =
            (step.placements.len(), step.placements.last().map_or(0, |last| last.rows.end));
        let decoded = only_decodes.then(|| DecodeStep { sequences, draft_tokens: rows - sequences });
        cost.record(decoded, now - std::mem::replace(&mut self.last_results, now));
    }

    /// Returns whether the task has ended.
    fn deliver_to(
        &mut self,
        id: RequestId,
        results: impl Iterator<Item = StepResult>,
        events: &mut Vec<Event>,
    ) -> bool {
        // Since the step was submitted, the task may have been preempted, or it may have ended or been
        // cancelled.
        let Some(task) = self.running.find(id).or_else(|| self.waiting.find(id)) else { return false };
        let before = task.sequence.usage;
        let outcome = task.deliver(results, &mut self.runner, &mut self.scratch, events);
        let after = task.sequence.usage;
        self.totals.generated_tokens += (after.generated_tokens - before.generated_tokens) as u64;
        self.totals.drafted_tokens += (after.drafted_tokens - before.drafted_tokens) as u64;
        self.totals.accepted_tokens += (after.accepted_tokens - before.accepted_tokens) as u64;

        let last_update = match outcome {
            Ok(None) => return false,
            Ok(Some(reason)) => Update::Finished(reason),
            Err(error) => Update::Failed(error),
        };
        events.push(task.sequence.event(last_update));
        true
    }
}
