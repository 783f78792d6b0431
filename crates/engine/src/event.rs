//! What the engine reports: the progress of each request, and its own counters.

use crate::sampling::Logprobs;

/// Names a request within its engine. Earlier requests have lower ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    pub(crate) number: u64,
    pub(crate) part: usize,
}

impl RequestId {
    /// Which of a [pooling request's](crate::PoolRequest) texts an event is about. For any other request it is zero.
    pub fn part(self) -> usize {
        self.part
    }

    /// The id that the request was given when it was added.
    pub fn whole(self) -> Self {
        Self { part: 0, ..self }
    }
}

/// Something that has happened to one request.
#[derive(Debug)]
pub struct Event {
    pub id: RequestId,
    pub update: Update,
    /// The request's counts so far.
    pub usage: Usage,
}

/// A request gives any number of tokens or rows of logits, and then it finishes or fails. So does each text of a
/// pooling request, after its one vector.
#[derive(Debug)]
pub enum Update {
    /// The next token of a reply. An end token is reported too.
    Token {
        token: u32,
        logprobs: Option<Logprobs>,
    },
    /// The logits that follow the token at `position`. Only a request for scoring gives these.
    Logits {
        position: usize,
        logits: Vec<f32>,
    },
    /// Those of each token of the prompt but the first. They come once, before the reply, if they were asked for.
    PromptLogprobs(Vec<Logprobs>),
    /// What the model makes of one text of a pooling request.
    Vector(Vec<f32>),
    Finished(FinishReason),
    /// This request has failed. The others go on.
    Failed(anyhow::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model gave one of the request's end tokens.
    EndToken,
    /// The reply reached its limit or the end of the context, or the last position has been scored.
    Length,
}

/// The token counts of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The tokens in the prompt.
    pub prompt_tokens: usize,
    /// The prompt tokens that the prefix cache supplied.
    pub cached_tokens: usize,
    /// The tokens in the reply.
    pub generated_tokens: usize,
    /// The draft tokens that the model verified.
    pub drafted_tokens: usize,
    /// The draft tokens that the model accepted.
    pub accepted_tokens: usize,
}

/// The engine's load now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The requests that take part in steps.
    pub running: usize,
    /// The requests that wait for a place or for memory.
    pub waiting: usize,
    /// The KV cache blocks that running requests hold, over all pools. A block that only the prefix cache
    /// keeps counts as free.
    pub blocks_used: usize,
    /// The KV cache blocks in all pools.
    pub blocks_total: usize,
    /// The slots of recurrent state that running requests hold.
    pub slots_used: usize,
    /// The steps that the model has run, not counting those of a draft model.
    pub steps: u64,
    /// The steps that were submitted before the one ahead of them was collected.
    pub pipelined_steps: u64,
    /// The prompt tokens of the requests that have started, and the tokens given for scoring.
    pub prompt_tokens: u64,
    /// The prompt tokens that the prefix cache supplied.
    pub cached_tokens: u64,
    /// The tokens in all replies.
    pub generated_tokens: u64,
    /// The draft tokens that the model verified.
    pub drafted_tokens: u64,
    /// The draft tokens that the model accepted.
    pub accepted_tokens: u64,
    /// The times that a request gave up its state to make room for another.
    pub preemptions: u64,
    /// The steps of the vision tower, which `steps` leaves out. A large picture takes many.
    pub tower_steps: u64,
    /// The pictures that went through the vision tower. One that is cut into tiles counts for each.
    pub encoded_tiles: u64,
}

impl Stats {
    /// The same load, with another engine's totals added to these.
    #[must_use]
    pub fn with_totals_of(&self, other: &Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            pipelined_steps: self.pipelined_steps + other.pipelined_steps,
            prompt_tokens: self.prompt_tokens + other.prompt_tokens,
            cached_tokens: self.cached_tokens + other.cached_tokens,
            generated_tokens: self.generated_tokens + other.generated_tokens,
            drafted_tokens: self.drafted_tokens + other.drafted_tokens,
            accepted_tokens: self.accepted_tokens + other.accepted_tokens,
            preemptions: self.preemptions + other.preemptions,
            tower_steps: self.tower_steps + other.tower_steps,
            encoded_tiles: self.encoded_tiles + other.encoded_tiles,
            ..*self
        }
    }
}
