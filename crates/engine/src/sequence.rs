//! The tokens of one request in progress, and the state that has been computed for them.

use crate::event::{Event, RequestId, Update, Usage};
use crate::runner::Lease;

pub(crate) struct Sequence {
    pub(crate) id: RequestId,
    /// The prompt, and then the reply so far.
    pub(crate) tokens: Vec<u32>,
    /// How many tokens the steps that are still running will add.
    pub(crate) pending_tokens: usize,
    /// Whether its request is greedy or seeded, so that a repeat should give the same tokens.
    pub(crate) has_fixed_draws: bool,
    pub(crate) lease: Lease,
    pub(crate) usage: Usage,
}

impl Sequence {
    pub(crate) fn new(id: RequestId, prompt: Vec<u32>, lease: Lease) -> Self {
        let usage = Usage { prompt_tokens: prompt.len(), ..Usage::default() };
        Self { id, tokens: prompt, pending_tokens: 0, has_fixed_draws: false, lease, usage }
    }

    /// Its length once the steps that are still running have been collected.
    pub(crate) fn len(&self) -> usize {
        self.tokens.len() + self.pending_tokens
    }

    /// How many of its tokens have not been through the model. That is one for a sequence that is decoding.
    pub(crate) fn uncomputed(&self) -> usize {
        self.len() - self.lease.computed()
    }

    /// Whether its reply has begun.
    pub(crate) fn is_replying(&self) -> bool {
        self.len() > self.usage.prompt_tokens
    }

    /// Whether only the newest token of its reply has yet to go through the model.
    pub(crate) fn is_decoding(&self) -> bool {
        self.is_replying() && self.uncomputed() == 1
    }

    pub(crate) fn event(&self, update: Update) -> Event {
        Event { id: self.id, update, usage: self.usage }
    }
}
