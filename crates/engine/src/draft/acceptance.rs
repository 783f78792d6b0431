//! Chooses the length of a sequence's next draft from its recent acceptance rate.

use super::Pace;

/// The most rows in a step with draft tokens. Up to here, every backend gives a row bit-identical results.
pub const DRAFT_ROWS: usize = celer_core::BATCH_INVARIANT_ROWS;

/// The rate that a sequence starts with counts as this many verified tokens.
const ASSUMED_WEIGHT: f32 = 2.0;
/// Each verified token multiplies the weight of all the earlier ones by this.
const DECAY: f32 = 0.95;
/// When no draft token is worth its cost, one is still tried after this many steps, in case the text has changed.
const PROBE_INTERVAL: u32 = 32;
/// Each such probe doubles the wait for the next, up to this.
const MAX_PROBE_INTERVAL: u32 = 256;

/// A moving average of how often one sequence's draft tokens are accepted.
pub(crate) struct Acceptance {
    accepted: f32,
    verified: f32,
    steps_since_draft: u32,
    probe_interval: u32,
    was_last_accepted: bool,
}

impl Acceptance {
    /// A new sequence is assumed to accept tokens at this rate, with so little weight that evidence soon wins.
    pub(crate) fn assuming(rate: f32) -> Self {
        Self {
            accepted: ASSUMED_WEIGHT * rate,
            verified: ASSUMED_WEIGHT,
            steps_since_draft: 0,
            probe_interval: PROBE_INTERVAL,
            was_last_accepted: false,
        }
    }

    pub(crate) fn rate(&self) -> f32 {
        self.accepted / self.verified
    }

    /// How many draft tokens to try. Call it once in each step.
    pub(crate) fn next_draft_length(&mut self, Pace { cost, max_tokens }: Pace) -> usize {
        let length = best_length(self.rate(), cost).min(max_tokens);
        self.steps_since_draft = self.steps_since_draft.saturating_add(1);
        if length > 0 {
            self.probe_interval = PROBE_INTERVAL;
            return length;
        }
        // A probe that was right is followed by another, until the average has caught up.
        let is_recovering = self.was_last_accepted && cost < 1.0;
        usize::from(is_recovering || self.steps_since_draft >= self.probe_interval)
    }

    /// Notes that a draft is being made.
    pub(crate) fn start_draft(&mut self) {
        if self.steps_since_draft >= self.probe_interval {
            self.probe_interval = (2 * self.probe_interval).min(MAX_PROBE_INTERVAL);
        }
        self.steps_since_draft = 0;
        self.was_last_accepted = false;
    }

    pub(crate) fn record(&mut self, is_accepted: bool) {
        self.accepted = self.accepted * DECAY + f32::from(is_accepted);
        self.verified = self.verified * DECAY + 1.0;
        self.was_last_accepted = is_accepted;
    }
}

/// The length of draft that gives the most tokens in a given time.
fn best_length(rate: f32, cost: f32) -> usize {
    let (mut tokens, mut time) = (1.0, 1.0);
    for length in 0..DRAFT_ROWS - 1 {
        // A draft token is accepted only if all those before it are too.
        let gain = rate.powi(length as i32 + 1);
        if gain / cost <= tokens / time {
            return length;
        }
        tokens += gain;
        time += cost;
    }
    DRAFT_ROWS - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_grow_with_acceptance_and_shrink_with_cost() {
        assert_eq!([0.05, 0.4, 0.7, 1.0].map(|rate| best_length(rate, 0.1)), [0, 2, 4, 7]);
        assert_eq!([0.3, 0.6, 0.8].map(|cost| best_length(0.7, cost)), [2, 1, 0]);
    }
}
