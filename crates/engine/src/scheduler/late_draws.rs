//! Gives a step that has started the settings of its draws that were not known when it was planned: masks that were
//! still being built, and penalties for draft tokens that only the device had seen.

use anyhow::Result;

use super::{ScheduledStep, Scheduler};
use crate::event::{Event, Update};
use crate::task::Task;

impl Scheduler {
    /// Waits for those settings, and puts them in the runner's started batch. Every earlier step must have been delivered.
    pub(crate) fn supply_draws(&mut self, step: &mut ScheduledStep, events: &mut Vec<Event>) -> Result<()> {
        self.runner.steps.collect_all()?;
        for late in step.late_draws.drain(..) {
            let placement = &step.placements[late];
            // Since the step was planned, the task may have ended or been cancelled.
            let Some((sequence, generation)) = self.running.find(placement.id).and_then(Task::generation)
            else {
                continue;
            };
            match generation.late_draws(sequence, &self.runner) {
                Ok(draws) => {
                    for (output, sampling) in placement.outputs.clone().zip(draws) {
                        self.runner.set_started_draw(output, sampling);
                    }
                }
                Err(error) => {
                    events.push(sequence.event(Update::Failed(error)));
                    self.remove(placement.id);
                }
            }
        }
        Ok(())
    }
}
