//! [Speculative decoding](https://arxiv.org/abs/2211.17192): a cheap drafter proposes a reply's next tokens,
//! and the model verifies them all in one step.
//!
//! The model draws every token just as it would have without a draft, and a draft token is accepted only if
//! it equals that draw. So drafting changes no token, whether the reply is greedy or sampled.

mod acceptance;
mod model;
mod prompt_lookup;
mod proposer;

use anyhow::Result;

pub(crate) use self::acceptance::Acceptance;
pub use self::acceptance::DRAFT_ROWS;
use self::model::DraftModel;
use self::prompt_lookup::PromptLookup;
pub(crate) use self::proposer::DraftRequest;
use self::proposer::Proposer;
use crate::event::RequestId;
use crate::runner::Runner;

/// Where draft tokens come from.
pub struct Drafter {
    proposer: Box<dyn Proposer>,
}

impl Drafter {
    /// Proposes that a reply goes on as an earlier part of the prompt or the reply did.
    pub fn prompt_lookup() -> Self {
        Self { proposer: Box::new(PromptLookup::default()) }
    }

    /// Proposes what this runner's model would say.
    pub(crate) fn from_runner(runner: Runner) -> Self {
        Self { proposer: Box::new(DraftModel::new(runner)) }
    }

    pub(crate) fn is_promising(&mut self, request: &DraftRequest) -> bool {
        self.proposer.is_promising(request)
    }

    pub(crate) fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<()> {
        self.proposer.propose(requests)
    }

    pub(crate) fn forget(&mut self, id: RequestId) {
        self.proposer.forget(id);
    }
}
