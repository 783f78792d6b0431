//! Measures what a draft token costs, as a share of a step that has none.
//!
//! That runs from a few hundredths on a GPU to most of a step on a small CPU, and depends on the model, so no table
//! could say where drafting pays. Timing decides only how long drafts are, and so never changes a token.

use std::collections::VecDeque;
use std::time::Duration;

use super::DRAFT_ROWS;

/// The cost of a head's draft token until it has been measured, or if it never is.
pub(super) const ASSUMED_COST: f32 = 0.1;
/// A draft token is never taken to be free, whatever a noisy clock says.
const MIN_COST: f32 = 0.02;

/// Now and then this many steps in a row go without drafts, to be timed. The first two may be slow or seem quick.
const PLAIN_STEPS: usize = 5;
/// They first come after this many steps, by when the kernels that drafts need have been compiled,
const FIRST_PLAIN_STEP: usize = 8;
/// and then once in this many.
const PLAIN_INTERVAL: usize = 512;
/// The cost is taken from this many steps with drafts, which closely follow plain ones.
const SAMPLES: usize = 9;

pub(crate) struct DraftCost {
    /// The latest measurements for each number of sequences that may have drafts, from one up.
    by_sequences: [Measurements; DRAFT_ROWS / 2],
    /// The sequences in the last step, if it did nothing but decode.
    last_sequences: Option<usize>,
    /// The times of the latest plain steps, since the sequences last changed.
    plain: VecDeque<Duration>,
    steps_since_plain: usize,
}

struct Measurements {
    costs: VecDeque<f32>,
    /// The steps that have wanted drafts.
    steps: usize,
}

/// What a step did, if it did nothing but decode.
#[derive(Clone, Copy)]
pub(crate) struct DecodeStep {
    pub(crate) sequences: usize,
    pub(crate) draft_tokens: usize,
}

impl Default for DraftCost {
    fn default() -> Self {
        Self {
            by_sequences: std::array::from_fn(|_| Measurements {
                costs: [ASSUMED_COST; SAMPLES].into(),
                steps: 0,
            }),
            last_sequences: None,
            plain: VecDeque::new(),
            steps_since_plain: 0,
        }
    }
}

impl DraftCost {
    /// The cost of one more draft token for each of this many sequences, or `None` if the next step should have no
    /// drafts. Call it once for each step.
    pub(crate) fn for_next_step(&mut self, sequences: usize) -> Option<f32> {
        let measurements = self.by_sequences.get_mut(sequences.checked_sub(1)?)?;
        let place_in_cycle = measurements.steps % PLAIN_INTERVAL;
        measurements.steps += 1;
        if (FIRST_PLAIN_STEP..FIRST_PLAIN_STEP + PLAIN_STEPS).contains(&place_in_cycle) {
            return None;
        }
        // Compiling and other programs only ever slow a step, so the quicker samples are the truer ones.
        let mut costs = Vec::from_iter(measurements.costs.iter().copied());
        costs.sort_by(f32::total_cmp);
        Some(costs[SAMPLES / 3].max(MIN_COST))
    }

    /// Notes the time from the end of the step before to the end of this one.
    pub(crate) fn record(&mut self, step: Option<DecodeStep>, time: Duration) {
        let sequences = step.map(|step| step.sequences);
        let is_like_last = std::mem::replace(&mut self.last_sequences, sequences) == sequences;
        let Some(step) = step.filter(|_| is_like_last) else { return self.plain.clear() };
        if step.draft_tokens == 0 {
            if self.plain.len() == PLAIN_STEPS {
                self.plain.pop_front();
            }
            self.plain.push_back(time);
            self.steps_since_plain = 0;
            return;
        }

        self.steps_since_plain += 1;
        if self.plain.len() == PLAIN_STEPS
            && self.steps_since_plain <= SAMPLES
            && let Some(measurements) = self.by_sequences.get_mut(step.sequences - 1)
        {
            let mut plain = Vec::from_iter(self.plain.iter().copied());
            plain.sort();
            let extra = time.div_duration_f32(plain[PLAIN_STEPS / 2]) - 1.0;
            measurements.costs.pop_front();
            measurements.costs.push_back(extra * step.sequences as f32 / step.draft_tokens as f32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate after some steps of one sequence with three draft tokens, of which every fifth step stalls.
    fn estimate(true_cost: f32) -> f32 {
        let mut cost = DraftCost::default();
        for step in 0..40 {
            let draft_tokens = cost.for_next_step(1).map_or(0, |_| 3);
            let stall = if step % 5 == 0 { 300.0 } else { 0.0 };
            let time = Duration::from_millis(10).mul_f32(1.0 + true_cost * draft_tokens as f32 + stall);
            cost.record(Some(DecodeStep { sequences: 1, draft_tokens }), time);
        }
        cost.for_next_step(1).unwrap()
    }

    #[test]
    fn the_cost_is_found_in_spite_of_stalls() {
        for true_cost in [0.05, 0.4, 1.2] {
            assert!((estimate(true_cost) - true_cost).abs() < 1e-3, "{true_cost}");
        }
    }

    #[test]
    fn a_crowd_gets_no_drafts() {
        assert_eq!(DraftCost::default().for_next_step(DRAFT_ROWS), None);
    }
}
