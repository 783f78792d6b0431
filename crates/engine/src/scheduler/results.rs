//! Hands the results of a step to its tasks, and retires those that end.

use celer_core::StepResult;

use super::{ScheduledStep, Scheduler};
use crate::event::{Event, RequestId, Update};

impl Scheduler {
    /// Turns a step's results into events.
    pub(crate) fn deliver(
        &mut self,
        step: &ScheduledStep,
        results: Vec<StepResult>,
        events: &mut Vec<Event>,
    ) {
        let mut results = results.into_iter();
        for recipient in &step.recipients {
            let mut own_results = results.by_ref().take(recipient.outputs);
            self.deliver_to(recipient.id, &mut own_results, events);
            // A task leaves results unread when it rejects a draft token or ends.
            own_results.for_each(drop);
        }
    }

    fn deliver_to(
        &mut self,
        id: RequestId,
        results: impl Iterator<Item = StepResult>,
        events: &mut Vec<Event>,
    ) {
        // Since the step was submitted, the task may have been preempted, or it may have ended or been
        // cancelled.
        let Some(task) = self.running.find(id).or_else(|| self.waiting.find(id)) else { return };
        let before = task.sequence.usage;
        let outcome = task.deliver(results, &mut self.runner, &mut self.scratch, events);
        let after = task.sequence.usage;
        self.totals.generated_tokens += (after.generated_tokens - before.generated_tokens) as u64;
        self.totals.drafted_tokens += (after.drafted_tokens - before.drafted_tokens) as u64;
        self.totals.accepted_tokens += (after.accepted_tokens - before.accepted_tokens) as u64;

        let last_update = match outcome {
            Ok(None) => return,
            Ok(Some(reason)) => Update::Finished(reason),
            Err(error) => Update::Failed(error),
        };
        events.push(task.sequence.event(last_update));
        self.remove(id);
    }
}
