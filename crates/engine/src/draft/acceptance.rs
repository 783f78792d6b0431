//! Chooses the length of a sequence's next draft from its recent acceptance rate.

/// The most rows in a step with draft tokens. Up to here, every backend gives a row bit-identical results.
pub const DRAFT_ROWS: usize = celer_core::BATCH_INVARIANT_ROWS;

/// A draft token is worth its row if it is at least this likely to be accepted.
const MIN_PROBABILITY: f32 = 0.35;
/// Each verified token multiplies the weight of all the earlier ones by this.
const DECAY: f32 = 0.92;
/// When no draft token is worth its row, one is still tried after this many steps, in case the text has
/// changed.
const PROBE_INTERVAL: u32 = 32;

/// A moving average of how often one sequence's draft tokens are accepted.
pub(crate) struct Acceptance {
    accepted: f32,
    verified: f32,
    steps_since_verified: u32,
}

/// A new sequence is assumed to accept three tokens in four, with so little weight that evidence soon wins.
impl Default for Acceptance {
    fn default() -> Self {
        Self { accepted: 1.5, verified: 2.0, steps_since_verified: 0 }
    }
}

impl Acceptance {
    /// How many draft tokens to try. Call it once in each step.
    pub(crate) fn next_draft_length(&mut self) -> usize {
        self.steps_since_verified = self.steps_since_verified.saturating_add(1);
        // A draft token is accepted only if all those before it are too.
        let rate = self.accepted / self.verified;
        let length = (1..DRAFT_ROWS).take_while(|&nth| rate.powi(nth as i32) >= MIN_PROBABILITY).count();
        if length == 0 && self.steps_since_verified >= PROBE_INTERVAL { 1 } else { length }
    }

    pub(crate) fn record(&mut self, is_accepted: bool) {
        self.accepted = self.accepted * DECAY + f32::from(is_accepted);
        self.verified = self.verified * DECAY + 1.0;
        self.steps_since_verified = 0;
    }
}
