//! What a caller asks for, and the checks that it must pass.

use anyhow::{Context, Result, ensure};
use celer_core::Tile;

use crate::VisionOptions;
use crate::runner::PromptTiles;
use crate::sampling::{Constraint, SamplingOptions};

/// A prompt to continue.
pub struct Request {
    pub prompt: Vec<u32>,
    /// What the prompt's placeholder tokens stand for, in order.
    pub tiles: Vec<Tile>,
    /// The most tokens in the reply. The reply also ends where the context does.
    pub max_tokens: usize,
    pub sampling: SamplingOptions,
    /// Any of these tokens ends the reply. If there are none, only its length does.
    pub end_tokens: Vec<u32>,
    /// Reports each token's log-probability, and those of this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens. The request then takes no part in the prefix cache, which holds no logits.
    pub prompt_logprobs: Option<usize>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Whether it uses the prefix cache. If not, it takes nothing from there and leaves nothing.
    pub reuse_prefix: bool,
    /// Requests share cached prefixes only if they have the same salt.
    pub cache_salt: String,
    /// Requests with the same number are one caller's, and take turns with other callers' requests.
    pub group: Option<u64>,
    /// Which of the model's [adapters](crate::Options::adapters) it goes through, if any. It shares cached prefixes only
    /// with requests that have the same.
    pub adapter: Option<usize>,
}

impl Request {
    /// A greedy request with no end token.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            prompt,
            tiles: Vec::new(),
            max_tokens,
            sampling: SamplingOptions::default(),
            end_tokens: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
            constraint: None,
            reuse_prefix: true,
            cache_salt: String::new(),
            group: None,
            adapter: None,
        }
    }

    /// Whether the same logits would always give it the same tokens.
    pub(crate) fn has_fixed_draws(&self) -> bool {
        /// Clients that can't send a temperature of zero send a tiny one.
        const MAX_GREEDY_TEMPERATURE: f32 = 0.01;
        let SamplingOptions { temperature, top_k, seed, .. } = self.sampling;
        seed.is_some() || temperature <= MAX_GREEDY_TEMPERATURE || top_k == 1
    }

    /// Refuses what an engine with this context and vocabulary could not run.
    pub fn check(&self, context: usize, vocab: usize) -> Result<()> {
        let length = self.prompt.len();
        ensure!(length > 0, "the prompt is empty; give at least one token");
        ensure!(
            length < context,
            "the prompt has {length} tokens, which leaves no room for a reply in a context of {context}; \
             shorten it or raise the context size"
        );
        for &token in &self.prompt {
            check_token(token, vocab)?;
        }
        for &(token, _) in &self.sampling.logit_bias {
            check_token(token, vocab)?;
        }
        self.sampling.check()
    }

    /// Refuses pictures that an engine with this tower could not take.
    pub fn check_tiles(&self, vision: Option<&VisionOptions>) -> Result<()> {
        self.placed_tiles(vision).map(drop)
    }

    pub(crate) fn placed_tiles(&self, vision: Option<&VisionOptions>) -> Result<PromptTiles> {
        if self.tiles.is_empty() {
            return Ok(PromptTiles::default());
        }
        let options = vision.context("the model has no vision tower to see pictures with")?;
        // A step has too few outputs to score all of a tile at once.
        let is_whole = options.vision.whole_tokens() > 0;
        ensure!(
            !is_whole || self.prompt_logprobs.is_none(),
            "this model can't score a prompt that has a picture"
        );
        options.place_tiles(&self.prompt, self.tiles.clone())
    }
}

/// Tokens whose logits are wanted at every position. The logits are reported step by step, as they are
/// computed.
pub struct ScoreRequest {
    pub tokens: Vec<u32>,
    /// The most positions that one step scores. A step may score fewer, because it has only so many outputs.
    pub chunk_size: usize,
    /// See [`Request::group`].
    pub group: Option<u64>,
}

impl ScoreRequest {
    /// A request that takes as much of each step as it can get.
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { tokens, chunk_size: usize::MAX, group: None }
    }

    /// Refuses what an engine with this context and vocabulary could not run.
    pub fn check(&self, context: usize, vocab: usize) -> Result<()> {
        let length = self.tokens.len();
        ensure!(self.chunk_size > 0, "the chunk size must be at least 1");
        ensure!(
            length <= context,
            "{length} tokens don't fit a context of {context}; give fewer or raise the context size"
        );
        for &token in &self.tokens {
            check_token(token, vocab)?;
        }
        Ok(())
    }
}

/// Texts that are each to become one vector. They take turns with other requests, a text at a time.
pub struct PoolRequest {
    pub texts: Vec<EncodedText>,
    /// For a model that gives logits: a text's vector is those of these tokens, after its last token.
    pub answers: Vec<u32>,
    /// See [`Request::adapter`].
    pub adapter: Option<usize>,
}

/// The tokens of a text, or of a pair of texts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EncodedText {
    pub tokens: Vec<u32>,
    /// See [`Span::second_text`](celer_core::Span::second_text).
    pub second_text: Option<usize>,
    /// See [`Span::first_pooled`](celer_core::Span::first_pooled).
    pub first_pooled: usize,
}

impl PoolRequest {
    /// Refuses what an engine with this context and vocabulary could not run.
    pub fn check(&self, context: usize, vocab: usize) -> Result<()> {
        ensure!(!self.texts.is_empty(), "there is no text; give at least one");
        for (index, EncodedText { tokens, .. }) in self.texts.iter().enumerate() {
            let length = tokens.len();
            ensure!(
                (1..=context).contains(&length),
                "text {index} has {length} tokens, but must have 1 to {context}"
            );
            tokens.iter().try_for_each(|&token| check_token(token, vocab))?;
        }
        self.answers.iter().try_for_each(|&token| check_token(token, vocab))
    }
}

fn check_token(token: u32, vocab: usize) -> Result<()> {
    ensure!((token as usize) < vocab, "token id {token} is outside the model's vocabulary of {vocab}");
    Ok(())
}
