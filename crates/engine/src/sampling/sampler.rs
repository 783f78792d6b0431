//! One request's way of choosing tokens: its random stream, penalties, biases and constraint.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Error, Result, ensure};
use celer_core::Sampling;

use super::constraint::{Constraint, NothingAllowed};
use super::draw::draw;
use super::logits::{NOT_FINITE, all_finite};
use super::logprobs::Logprobs;
use super::options::SamplingOptions;

/// Below this temperature a draw is greedy, because the noise would be lost in the rounding of the scaled
/// logits.
const MIN_TEMPERATURE: f32 = 1e-5;

pub(crate) struct Sampler {
    options: SamplingOptions,
    seed: u64,
    /// The settings of the next draw, with its mask but without its key.
    next_draw: Sampling,
    /// How often each token is in the reply, with a zero for those that are only in the prompt. It is kept
    /// only if there is a penalty.
    token_counts: Option<HashMap<u32, u32>>,
    /// How many of the likeliest tokens to report, if log-probabilities are wanted at all.
    top_logprobs: Option<usize>,
    /// It is dropped once its mask is fixed.
    constraint: Option<Box<dyn Constraint>>,
}

impl Sampler {
    pub(crate) fn new(
        options: SamplingOptions,
        constraint: Option<Box<dyn Constraint>>,
        top_logprobs: Option<usize>,
        prompt: &[u32],
    ) -> Result<Self> {
        let SamplingOptions { temperature, top_k, top_p, min_p, .. } = options;
        let mut next_draw = Sampling::GREEDY;
        if temperature >= MIN_TEMPERATURE {
            next_draw = Sampling { temperature, top_k, top_p, min_p, ..next_draw };
        }
        let mut token_counts = None;
        if options.has_penalties() {
            token_counts = Some(prompt.iter().map(|&token| (token, 0)).collect());
        }
        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let mut sampler = Self { options, seed, next_draw, token_counts, top_logprobs, constraint };
        sampler.update_mask()?;
        Ok(sampler)
    }

    /// The settings for drawing the token at `position`.
    pub(crate) fn sampling(&self, position: usize) -> Sampling {
        let key = split_mix(split_mix(self.seed) ^ position as u64);
        Sampling { key, ..self.next_draw.clone() }
    }

    /// Whether a draw needs more than a [`Sampling`] can say, so that only the host can make it.
    pub(crate) fn needs_logits(&self) -> bool {
        self.token_counts.is_some() || self.top_logprobs.is_some() || !self.options.logit_bias.is_empty()
    }

    /// Whether a draw's mask is known only once the token before it is.
    pub(crate) fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    /// Chooses the token at `position` on the host, with its log-probabilities if they are wanted.
    pub(crate) fn choose(
        &self,
        mut logits: Vec<f32>,
        position: usize,
        scratch: &mut Vec<f32>,
    ) -> Result<(u32, Option<Logprobs>)> {
        ensure!(all_finite(&logits), NOT_FINITE);
        let Some(count) = self.top_logprobs else {
            return Ok((self.adjust_and_draw(&mut logits, position, scratch)?, None));
        };
        let token = self.adjust_and_draw(&mut logits.clone(), position, scratch)?;
        Ok((token, Some(Logprobs::of(&logits, token, count))))
    }

    fn adjust_and_draw(&self, logits: &mut [f32], position: usize, scratch: &mut Vec<f32>) -> Result<u32> {
        for &(token, bias) in &self.options.logit_bias {
            let logit = &mut logits[token as usize];
            *logit = (*logit + bias).min(f32::MAX);
        }
        for (&token, &count) in self.token_counts.iter().flatten() {
            let logit = &mut logits[token as usize];
            // A banned token stays banned.
            if logit.is_finite() {
                *logit = self.penalize(*logit, count);
            }
        }
        draw(logits, &self.sampling(position), scratch).context(NothingAllowed)
    }

    /// The logit of a token that has been seen, and that is in the reply `count` times.
    fn penalize(&self, logit: f32, count: u32) -> f32 {
        let SamplingOptions { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.options;
        let scaled = if logit > 0.0 { logit / repetition_penalty } else { logit * repetition_penalty };
        let penalty = if count > 0 { presence_penalty + frequency_penalty * count as f32 } else { 0.0 };
        // It is clamped twice, so that absurd penalties give neither infinity nor NaN.
        (scaled.clamp(f32::MIN, f32::MAX) - penalty).clamp(f32::MIN, f32::MAX)
    }

    /// Explains why a device could choose no token.
    pub(crate) fn why_no_token(&self) -> Error {
        let mask_is_empty =
            self.next_draw.mask.as_ref().is_some_and(|mask| mask.iter().all(|&word| word == 0));
        if mask_is_empty { Error::msg(NothingAllowed) } else { Error::msg(NOT_FINITE) }
    }

    /// Moves past a token of a reply that goes on.
    pub(crate) fn advance(&mut self, token: u32) -> Result<()> {
        if let Some(counts) = &mut self.token_counts {
            *counts.entry(token).or_default() += 1;
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        self.update_mask()
    }

    fn update_mask(&mut self) -> Result<()> {
        if let Some(constraint) = &mut self.constraint {
            self.next_draw.mask = constraint.mask()?;
            if constraint.is_fixed() {
                self.constraint = None;
            }
        }
        Ok(())
    }
}

/// The output function of SplitMix64, which gives unrelated keys for neighbouring seeds and positions.
fn split_mix(value: u64) -> u64 {
    let mut z = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
