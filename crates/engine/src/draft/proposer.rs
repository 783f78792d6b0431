//! What the scheduler asks of a drafter that works from a sequence's tokens alone.

use anyhow::Result;
use celer_core::Token;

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
    pub(crate) draft: &'a mut Vec<Token>,
}

pub(crate) trait Proposer: Send {
    /// Whether this sequence is likely to get a draft soon. Its newest token may be missing, and the
    /// answer must be cheap.
    fn is_promising(&mut self, id: RequestId, tokens: &[u32]) -> bool;

    /// Writes the drafts of all the sequences in one step of the model.
    fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<()>;

    /// Drops all that it holds for a sequence that has ended or been preempted.
    fn forget(&mut self, id: RequestId);
}
