//! How a chat reply is sampled, and when it stops.

use crate::{Request, SamplingOptions};

/// The settings of one chat reply. Start from [`Model::reply_options`](crate::Model::reply_options), which has the
/// model's own sampling defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReplyOptions {
    /// By default, the reply may fill the context.
    pub max_tokens: usize,
    /// The reply doesn't end within this many tokens, unless its grammar allows nothing else.
    pub min_tokens: usize,
    /// The model's reasoning is closed after this many tokens, so that it goes on to answer.
    pub reasoning_budget: Option<usize>,
    pub sampling: SamplingOptions,
    /// The reply ends just before any of these strings. One may spell a special token.
    pub stop: Vec<String>,
    /// More end tokens, which count even with `ignore_eos`.
    pub stop_tokens: Vec<u32>,
    /// Includes the stop string that ended the reply in its text.
    pub keeps_stop: bool,
    /// Spells out special tokens in the text.
    pub keeps_special: bool,
    /// Goes on past an end token, without banning it. A reply that has a grammar can't do this.
    pub ignore_eos: bool,
    /// Ends a reply that keeps repeating itself. See [`Prompter::names_sampling`](crate::Prompter::names_sampling).
    pub stop_loops: bool,
    /// Reports each token's log-probability in its [`ChatDelta`](crate::ChatDelta), with those of this many of the
    /// likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens. The prefix cache is then not used.
    pub prompt_logprobs: Option<usize>,
    /// Whether the reply uses the prefix cache. If not, it neither reads the cache nor adds to it.
    pub reuse_prefix: bool,
    /// Replies share cached prefixes only if they have the same salt. Give each user their own.
    pub cache_salt: String,
    /// Replies with the same number count as one caller's, and callers take turns.
    pub group: Option<u64>,
}

impl ReplyOptions {
    pub(super) fn new(sampling: SamplingOptions) -> Self {
        Self {
            max_tokens: usize::MAX,
            min_tokens: 0,
            reasoning_budget: None,
            sampling,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            keeps_stop: false,
            keeps_special: false,
            ignore_eos: false,
            stop_loops: false,
            logprobs: None,
            prompt_logprobs: None,
            reuse_prefix: true,
            cache_salt: String::new(),
            group: None,
        }
    }

    pub(super) fn applied_to(&self, request: Request) -> Request {
        Request {
            max_tokens: self.max_tokens,
            min_tokens: self.min_tokens,
            sampling: self.sampling.clone(),
            stop: self.stop.clone(),
            stop_tokens: self.stop_tokens.clone(),
            ignore_eos: self.ignore_eos,
            stop_loops: self.stop_loops,
            logprobs: self.logprobs,
            prompt_logprobs: self.prompt_logprobs,
            reuse_prefix: self.reuse_prefix,
            cache_salt: self.cache_salt.clone(),
            group: self.group,
            ..request
        }
    }
}
