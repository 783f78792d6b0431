//! [Speculative decoding](https://arxiv.org/abs/2211.17192): a cheap drafter proposes a reply's next tokens,
//! and the model verifies them all in one step.
//!
//! The model draws every token just as it would have without a draft, and a draft token is accepted only if
//! it equals that draw. So drafting changes no token, whether the reply is greedy or sampled.

mod acceptance;
mod cost;
mod head;
mod model;
mod prompt_lookup;
mod proposer;

use celer_core::DraftHead;

pub(crate) use self::acceptance::Acceptance;
pub use self::acceptance::DRAFT_ROWS;
pub(crate) use self::cost::DecodeStep;
use self::cost::{ASSUMED_COST, DraftCost};
pub(crate) use self::head::{Drafting, Followed, HeadDrafter};
use self::model::DraftModel;
use self::prompt_lookup::PromptLookup;
pub(crate) use self::proposer::{DraftRequest, Proposer};
use crate::event::RequestId;
use crate::runner::Runner;

/// What a proposer's draft token is taken to cost, as a share of a step. The host makes it while the device waits.
const PROPOSER_COST: f32 = 0.2;

/// Until there is evidence, three draft tokens in four are assumed to be accepted.
pub(crate) const ASSUMED_RATE: f32 = 0.75;

/// Where draft tokens come from.
pub struct Drafter {
    pub(crate) source: DraftSource,
    /// This is `None` if the cost of a draft token is assumed.
    pub(crate) measured_cost: Option<DraftCost>,
    /// The acceptance rate that a new sequence is assumed to have.
    pub(crate) usual_rate: f32,
}

/// How freely to draft.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    /// The share of a step that one more draft token for each sequence costs.
    cost: f32,
    max_tokens: usize,
}

impl Pace {
    fn at(cost: f32) -> Self {
        Self { cost, max_tokens: DRAFT_ROWS - 1 }
    }
}

pub(crate) enum DraftSource {
    /// It works from the tokens alone, between the model's steps.
    Proposer(Box<dyn Proposer>),
    /// It works from the model's hidden states.
    Head(HeadDrafter),
}

impl Drafter {
    /// Proposes that a reply goes on as an earlier part of the prompt or the reply did.
    pub fn prompt_lookup() -> Self {
        Self::new(DraftSource::Proposer(Box::new(PromptLookup::default())))
    }

    /// Proposes what this runner's model would say.
    pub(crate) fn from_runner(runner: Runner) -> Self {
        Self::new(DraftSource::Proposer(Box::new(DraftModel::new(runner))))
    }

    /// Drafts with a head that is among the graphs of the engine's own program.
    pub fn head(head: DraftHead) -> Self {
        Self::new(DraftSource::Head(HeadDrafter::new(head)))
    }

    fn new(source: DraftSource) -> Self {
        Self { source, measured_cost: None, usual_rate: ASSUMED_RATE }
    }

    /// Times the engine's steps, and drafts only as much as that shows to pay.
    pub fn while_it_pays(self) -> Self {
        Self { measured_cost: Some(DraftCost::default()), ..self }
    }

    /// Drops all that it holds for a sequence that has ended or been preempted.
    pub(crate) fn forget(&mut self, id: RequestId, acceptance: &Acceptance) {
        match &mut self.source {
            DraftSource::Proposer(proposer) => proposer.forget(id),
            // A head that suits one reply suits the next, whereas a proposer's luck depends on the text.
            DraftSource::Head(_) => self.usual_rate = self.usual_rate.midpoint(acceptance.rate()),
        }
    }

    /// How to draft for this many sequences, or `None` if the next step should have no drafts. Call it once for each step.
    pub(crate) fn next_pace(&mut self, sequences: usize) -> Option<Pace> {
        match (&mut self.measured_cost, &self.source) {
            (Some(cost), _) => cost.next_pace(sequences),
            (None, DraftSource::Proposer(_)) => Some(Pace::at(PROPOSER_COST)),
            (None, DraftSource::Head(_)) => Some(Pace::at(ASSUMED_COST)),
        }
    }
}
