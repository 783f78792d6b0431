//! Measures what a draft token costs, as a share of a step that has none.
//!
//! That runs from a few hundredths on a GPU to most of a step on a small CPU, and depends on the model, so no table
//! could say where drafting pays. Timing decides only how long drafts are, and so never changes a token.

use std::collections::VecDeque;
use std::time::Duration;

use super::{DRAFT_ROWS, Pace};

/// The cost of a head's draft token until it has been measured, or if it never is.
pub(super) const ASSUMED_COST: f32 = 0.1;
/// A draft token is never taken to be free, whatever a noisy clock says.
const MIN_COST: f32 = 0.02;

/// A measurement starts with this many steps in a row that have no drafts. The first two may be slow or seem quick.
const PLAIN_STEPS: usize = 5;
/// It then takes a sample from each of this many steps that have some.
const SAMPLES: usize = 9;
/// Until there are this many samples, a draft has one token. The first two steps of a shape prepare its kernels.
const FEWEST_SAMPLES: usize = 3;
/// The cost is measured again after this many steps with no sample.
const MEASUREMENT_INTERVAL: usize = 512;

#[derive(Default)]
pub(crate) struct DraftCost {
    /// For each number of sequences that may have drafts, from one up.
    by_sequences: [Samples; DRAFT_ROWS / 2],
    /// The sequences in the last step, if it did nothing but decode.
    last_sequences: Option<usize>,
    /// The times of the latest steps that had no drafts, while later steps can be compared with them.
    plain: VecDeque<Duration>,
    steps_since_plain: usize,
}

#[derive(Default)]
struct Samples {
    /// The latest ones.
    costs: VecDeque<f32>,
    steps_since_last: usize,
}

/// What a step did, if it did nothing but decode.
#[derive(Clone, Copy)]
pub(crate) struct DecodeStep {
    pub(crate) sequences: usize,
    pub(crate) draft_tokens: usize,
}

impl DraftCost {
    /// How to draft for this many sequences, or `None` if the next step should have no drafts. Call it once for each step.
    pub(super) fn next_pace(&mut self, sequences: usize) -> Option<Pace> {
        let samples = self.by_sequences.get_mut(sequences.checked_sub(1)?)?;
        samples.steps_since_last += 1;
        let wants_more = samples.costs.len() < SAMPLES || samples.steps_since_last > MEASUREMENT_INTERVAL;
        if wants_more && self.plain.len() < PLAIN_STEPS {
            return None;
        }
        if samples.costs.len() < FEWEST_SAMPLES {
            return Some(Pace { cost: ASSUMED_COST, max_tokens: 1 });
        }
        // Compiling and other programs only ever slow a step, so the quicker samples are the truer ones.
        let mut costs = Vec::from_iter(samples.costs.iter().copied());
        costs.sort_by(f32::total_cmp);
        Some(Pace::at(costs[(costs.len() - 1) / 4].max(MIN_COST)))
    }

    /// Notes the time from the end of the step before to the end of this one.
    pub(crate) fn record(&mut self, step: Option<DecodeStep>, time: Duration) {
        let sequences = step.map(|step| step.sequences);
        let is_like_last = std::mem::replace(&mut self.last_sequences, sequences) == sequences;
        let Some(step) = step.filter(|_| is_like_last) else { return self.plain.clear() };
        if step.draft_tokens == 0 {
            push_latest(&mut self.plain, time, PLAIN_STEPS);
            self.steps_since_plain = 0;
            return;
        }

        if self.plain.len() == PLAIN_STEPS
            && let Some(samples) = self.by_sequences.get_mut(step.sequences - 1)
        {
            let mut plain = Vec::from_iter(self.plain.iter().copied());
            plain.sort();
            let extra = time.div_duration_f32(plain[PLAIN_STEPS / 2]) - 1.0;
            push_latest(
                &mut samples.costs,
                extra * step.sequences as f32 / step.draft_tokens as f32,
                SAMPLES,
            );
            samples.steps_since_last = 0;
        }
        // The context grows, so the plain steps soon stop being a fair comparison.
        self.steps_since_plain += 1;
        if self.steps_since_plain >= SAMPLES {
            self.plain.clear();
        }
    }
}

fn push_latest<T>(latest: &mut VecDeque<T>, item: T, most: usize) {
    if latest.len() == most {
        latest.pop_front();
    }
    latest.push_back(item);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs replies of `steps` each, in which every fifth step stalls. Returns the estimate and the steps that were plain.
    fn measure(true_cost: f32, replies: usize, steps: usize) -> (f32, usize) {
        let (mut cost, mut estimate, mut plain_steps) = (DraftCost::default(), f32::NAN, 0);
        for step in 0..replies * steps {
            if step % steps == 0 {
                cost.record(None, Duration::from_secs(1));
            }
            let pace = cost.next_pace(1);
            let draft_tokens = pace.map_or(0, |pace| pace.max_tokens.min(3));
            let stall = if step % 5 == 0 { 300.0 } else { 0.0 };
            let time = Duration::from_millis(10).mul_f32(1.0 + true_cost * draft_tokens as f32 + stall);
            cost.record(Some(DecodeStep { sequences: 1, draft_tokens }), time);
            estimate = pace.map_or(estimate, |pace| pace.cost);
            plain_steps += usize::from(pace.is_none());
        }
        (estimate, plain_steps)
    }

    #[test]
    fn the_cost_is_soon_found_in_spite_of_stalls_and_short_replies() {
        for true_cost in [0.05, 0.4, 1.2] {
            for (replies, steps) in [(1, 10), (3, 8)] {
                assert!((measure(true_cost, replies, steps).0 - true_cost).abs() < 1e-3, "{true_cost}");
            }
        }
    }

    #[test]
    fn few_steps_go_without_drafts_for_the_sake_of_timing() {
        assert!(measure(0.05, 20, 100).1 < 30);
    }
}
