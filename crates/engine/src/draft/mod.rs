//! Speculation: guessing a reply's next tokens, so that one step can check several.
//!
//! The model draws every token just as it would have, and a guess is kept only if it equals the draw. So
//! drafting changes no token, greedy or sampled.

mod lookup;
mod model;

use anyhow::Result;

use self::lookup::Lookup;
use self::model::DraftModel;
use crate::sequence::Sequence;
use crate::{EngineCore, RequestId};

/// The most rows in a step with guesses. Up to here, every backend gives a row the bytes that it has alone.
pub const DRAFT_ROWS: usize = celer_core::BATCH_INVARIANT_ROWS;

/// A guess earns its row if it is at least this likely to be kept.
const WORTHWHILE: f32 = 0.35;
/// The weight that a guess's outcome keeps at each later one.
const DECAY: f32 = 0.92;
/// Where guesses are not worthwhile, one is still tried after this many steps.
const PROBE_INTERVAL: u32 = 32;

/// Where guesses come from.
pub struct Drafter(pub(crate) Box<dyn Guesser>);

impl Drafter {
    /// Guesses that a reply goes on as an earlier part of the prompt or the reply did.
    pub fn prompt_lookup() -> Self {
        Self(Box::new(Lookup::default()))
    }

    /// Guesses with a smaller model that has the same tokenizer.
    pub fn model(engine: EngineCore) -> Self {
        Self(Box::new(DraftModel::new(engine)))
    }
}

pub(crate) trait Guesser: Send {
    /// Whether a guess is likely soon, going by the tokens that are known. It must be cheap.
    fn is_promising(&mut self, sequence: &Sequence) -> bool;

    /// Appends up to `count` guesses at what follows the sequence's tokens.
    fn guess(&mut self, sequence: &Sequence, count: usize, guesses: &mut Vec<u32>) -> Result<()>;

    fn forget(&mut self, id: RequestId);
}

/// How one sequence's guesses have fared lately.
pub(crate) struct Record {
    kept: f32,
    checked: f32,
    idle_steps: u32,
}

impl Default for Record {
    fn default() -> Self {
        Self { kept: 1.5, checked: 2.0, idle_steps: 0 }
    }
}

impl Record {
    /// How many guesses this step should try.
    pub(crate) fn next_length(&mut self) -> usize {
        self.idle_steps = self.idle_steps.saturating_add(1);
        let rate = self.kept / self.checked;
        let worthwhile = (1..DRAFT_ROWS).take_while(|&count| rate.powi(count as i32) >= WORTHWHILE).count();
        worthwhile.max(usize::from(self.idle_steps >= PROBE_INTERVAL))
    }

    pub(crate) fn note(&mut self, kept: bool) {
        self.kept = self.kept * DECAY + f32::from(kept);
        self.checked = self.checked * DECAY + 1.0;
        self.idle_steps = 0;
    }
}
