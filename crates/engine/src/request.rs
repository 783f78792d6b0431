//! What a caller asks for, and the checks that it must pass.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

/// One sequence to continue.
pub struct Request {
    pub prompt: Vec<u32>,
    /// The reply also ends where the context does.
    pub max_tokens: usize,
    pub sampling: SamplingOptions,
    /// Any of these ends the reply. With none, only its length does.
    pub end_tokens: Vec<u32>,
    /// Reports each token's log-probability, and those of this many of the likeliest.
    pub logprobs: Option<usize>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Whether it uses the prefix cache. If not, it takes nothing from there and leaves nothing.
    pub reuse_prefix: bool,
    /// Requests share cached prefixes only if they have the same salt.
    pub cache_salt: String,
    /// Requests with the same number are one caller's, and take turns with other callers'.
    pub group: Option<u64>,
}

/// How tokens are drawn. Biases apply first, then penalties, then the rest in the order of the fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; zero keeps all.
    pub top_k: u32,
    /// Keeps the fewest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply.
    pub repetition_penalty: f32,
    /// Comes off the logit of each token that is in the reply.
    pub presence_penalty: f32,
    /// Comes off a token's logit once for each time that it is in the reply.
    pub frequency_penalty: f32,
    /// Added to these tokens' logits. Negative infinity bans one.
    pub logit_bias: Vec<(u32, f32)>,
    /// Without one, each request gets a fresh seed.
    pub seed: Option<u64>,
}

/// Limits a reply to a language, such as a grammar's.
pub trait Constraint: Send {
    /// The tokens that may come next: bit `t % 32` of word `t / 32` for token `t`. `None` allows all.
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>>;

    /// Moves past a token that the last mask allowed. The token that ends a reply is not reported.
    fn accept(&mut self, token: u32) -> Result<()>;

    /// Whether the last mask holds for all the rest of the reply. Steps then need not wait for each other.
    fn is_fixed(&self) -> bool {
        false
    }
}

impl Request {
    /// A greedy request with no end token.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        let sampling = SamplingOptions::default();
        Self {
            prompt,
            max_tokens,
            sampling,
            end_tokens: Vec::new(),
            logprobs: None,
            constraint: None,
            reuse_prefix: true,
            cache_salt: String::new(),
            group: None,
        }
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
        check_ids(self.prompt.iter().copied(), vocab)?;
        check_ids(self.sampling.logit_bias.iter().map(|&(token, _)| token), vocab)?;
        self.sampling.check()
    }
}

pub(crate) fn check_ids(mut ids: impl Iterator<Item = u32>, vocab: usize) -> Result<()> {
    match ids.find(|&id| id as usize >= vocab) {
        Some(id) => bail!("token id {id} is outside the model's vocabulary of {vocab}"),
        None => Ok(()),
    }
}

/// Greedy, with no penalty.
impl Default for SamplingOptions {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

impl SamplingOptions {
    /// Whether a repetition, presence or frequency penalty applies.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Refuses values that describe no distribution.
    pub fn check(&self) -> Result<()> {
        let rules = [
            ("temperature", self.temperature, self.temperature >= 0.0, "zero or more"),
            ("top_p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1"),
            ("min_p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty, self.repetition_penalty > 0.0, "more than zero"),
            ("presence_penalty", self.presence_penalty, true, "a finite number"),
            ("frequency_penalty", self.frequency_penalty, true, "a finite number"),
        ];
        for (name, value, valid, range) in rules {
            ensure!(valid && value.is_finite(), "{name} must be {range}, not {value}");
        }
        for &(token, bias) in &self.logit_bias {
            ensure!(bias < f32::INFINITY, "the logit bias of token {token} can't be {bias}");
        }
        Ok(())
    }
}
