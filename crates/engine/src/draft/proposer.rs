//! What the scheduler asks of every kind of drafter.

use anyhow::Result;

use crate::event::RequestId;
use crate::sampling::Sampler;

/// One sequence's wish for draft tokens.
pub(crate) struct DraftRequest<'a> {
    pub(crate) id: RequestId,
    /// The tokens that the draft is to continue. From one request to the next, they only grow.
    pub(crate) tokens: &'a [u32],
    /// How the model will draw the real tokens.
    pub(crate) sampler: &'a Sampler,
    pub(crate) max_tokens: usize,
    /// Where the draft tokens go. It starts empty, and may stay so.
    pub(crate) draft: &'a mut Vec<u32>,
}

pub(super) trait Proposer: Send {
    /// Whether this sequence is likely to get a draft soon. The request may lack the newest token, and the
    /// answer must be cheap.
    fn is_promising(&mut self, request: &DraftRequest) -> bool;

    /// Writes the drafts of all the sequences in one step of the model.
    fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<()>;

    /// Drops all that it holds for a sequence that has ended or been preempted.
    fn forget(&mut self, id: RequestId);
}
