//! The sampling settings that a caller gives.

use anyhow::{Result, ensure};
use celer_core::Penalties;

/// How tokens are drawn. Biases apply first, then penalties, and then the rest in the order of the fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// Divides the logits. Zero takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps them all.
    pub top_k: u32,
    /// Keeps the fewest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply.
    pub repetition_penalty: f32,
    /// Is subtracted from the logit of each token that is in the reply.
    pub presence_penalty: f32,
    /// Is subtracted from a token's logit once for each time that the token is in the reply.
    pub frequency_penalty: f32,
    /// Pairs of a token and a number that is added to its logit. Negative infinity bans the token.
    pub logit_bias: Vec<(u32, f32)>,
    /// Fixes the random draws. Without a seed, each request gets a fresh one.
    pub seed: Option<u64>,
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
        self.penalties() != Penalties::NONE
    }

    pub(super) fn penalties(&self) -> Penalties {
        Penalties {
            repetition: self.repetition_penalty,
            presence: self.presence_penalty,
            frequency: self.frequency_penalty,
        }
    }

    /// Refuses values that describe no distribution.
    pub fn check(&self) -> Result<()> {
        let is_fraction = |value| (0.0..=1.0).contains(&value);
        check_value("temperature", self.temperature, "zero or more", |value| value >= 0.0)?;
        check_value("top_p", self.top_p, "from 0 to 1", is_fraction)?;
        check_value("min_p", self.min_p, "from 0 to 1", is_fraction)?;
        check_value("repetition_penalty", self.repetition_penalty, "more than zero", |value| value > 0.0)?;
        check_value("presence_penalty", self.presence_penalty, "a finite number", f32::is_finite)?;
        check_value("frequency_penalty", self.frequency_penalty, "a finite number", f32::is_finite)?;
        for &(token, bias) in &self.logit_bias {
            ensure!(bias < f32::INFINITY, "the logit bias of token {token} can't be {bias}");
        }
        Ok(())
    }
}

fn check_value(name: &str, value: f32, range: &str, is_in_range: fn(f32) -> bool) -> Result<()> {
    ensure!(value.is_finite() && is_in_range(value), "{name} must be {range}, not {value}");
    Ok(())
}
