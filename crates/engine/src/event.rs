//! What the engine reports: the progress of each request, and its own counters.

/// Names a request within its engine. Earlier requests have lower ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

#[derive(Debug)]
pub struct Event {
    pub id: RequestId,
    pub update: Update,
    /// The request's counts so far.
    pub usage: Usage,
}

/// A request gives any number of tokens, and then finishes or fails.
#[derive(Debug)]
pub enum Update {
    /// The next token. An end token is reported too.
    Token {
        token: u32,
        logprobs: Option<Logprobs>,
    },
    /// The logits that follow the token at `position`. Only a request for scoring gives these.
    Logits {
        position: usize,
        logits: Vec<f32>,
    },
    Finished(FinishReason),
    /// Only this request has failed.
    Failed(anyhow::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    EndToken,
    /// The reply reached its limit or the end of the context.
    Length,
}

/// Natural-log probabilities under the model itself: before biases, penalties, masks and temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

/// Token counts of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Prompt tokens that the prefix cache supplied.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// Tokens that were guessed ahead, and how many of the guesses were right.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
}

/// The engine's load now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// Blocks that running sequences hold, over all pools. Those that only the prefix cache keeps are free.
    pub blocks_used: usize,
    pub blocks_total: usize,
    pub slots_used: usize,
    pub steps: u64,
    /// Steps that were submitted before the one ahead of them was collected.
    pub pipelined_steps: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    /// Times that a sequence gave up its state to an older one.
    pub preemptions: u64,
}
