//! Gives a step that has started the masks that were still being built when it was planned.

use super::{ScheduledStep, Scheduler};
use crate::event::{Event, Update};
use crate::task::TaskKind;

impl Scheduler {
    /// Waits for each mask, and puts it in the runner's started batch. Every earlier step must have been delivered.
    pub(crate) fn supply_masks(&mut self, step: &mut ScheduledStep, events: &mut Vec<Event>) {
        for late in step.late_masks.drain(..) {
            // Since the step was planned, the task may have ended or been cancelled.
            let Some(task) = self.running.find(late.id) else { continue };
            let TaskKind::Generation(generation) = &mut task.kind else { continue };
            match generation.next_mask() {
                Ok(mask) => self.runner.set_started_mask(late.output, mask),
                Err(error) => {
                    events.push(task.sequence.event(Update::Failed(error)));
                    self.remove(late.id);
                }
            }
        }
    }
}
