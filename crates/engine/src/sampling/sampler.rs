//! One request's way of choosing tokens: its random stream, penalties, biases and constraint.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use celer_core::{Adjustments, Penalties, Sampling};

use super::constraint::NothingAllowed;
use super::draw::draw;
use super::logits::{NOT_FINITE, all_finite};
use super::logprobs::Logprobs;
use super::masks::Masks;
use super::options::SamplingOptions;

/// Below this temperature a draw is greedy, because the noise would be lost in the rounding of the scaled
/// logits.
const MIN_TEMPERATURE: f32 = 1e-5;

pub(crate) struct Sampler {
    seed: u64,
    /// The settings of the next draw, without its key and its mask.
    next_draw: Sampling,
    masks: Masks,
}

impl Sampler {
    pub(crate) fn new(
        options: &SamplingOptions,
        masks: Masks,
        top_logprobs: Option<usize>,
        prompt: &[u32],
    ) -> Self {
        let SamplingOptions { temperature, top_k, top_p, min_p, .. } = *options;
        let mut next_draw = Sampling { top_logprobs, ..Sampling::GREEDY };
        if temperature >= MIN_TEMPERATURE {
            next_draw = Sampling { temperature, top_k, top_p, min_p, ..next_draw };
        }
        if options.has_penalties() || !options.logit_bias.is_empty() {
            next_draw.adjustments = Some(Adjustments::new(options.penalties(), &options.logit_bias, prompt));
        }
        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Self { seed, next_draw, masks }
    }

    /// The settings for drawing the token at `position`, as far as the tokens so far decide them.
    fn sampling(&self, position: usize) -> Sampling {
        let key = split_mix(split_mix(self.seed) ^ position as u64);
        Sampling { key, mask: self.masks.current(), ..self.next_draw.clone() }
    }

    /// The settings with which a draft model draws for `position`. Its vocabulary may lack an adjusted token.
    pub(crate) fn draft_sampling(&self, position: usize) -> Sampling {
        Sampling { adjustments: None, top_logprobs: None, ..self.sampling(position) }
    }

    /// The settings with which a draft head draws for `position`. With the model's own noise, the two mostly draw alike.
    pub(crate) fn head_sampling(&self, position: usize) -> Sampling {
        let mut sampling = Sampling { top_logprobs: None, ..self.sampling(position) };
        sampling.mask.take_if(|_| self.is_constrained());
        sampling
    }

    /// The settings with which a device draws the token at `position`, and the one after each draft token.
    ///
    /// `pending` is the output of the last step that chooses the token before, if the host has yet to see that.
    /// All of them have the mask that was last built.
    pub(crate) fn device_draws(
        &self,
        position: usize,
        pending: Option<usize>,
        draft: &[u32],
    ) -> Vec<Sampling> {
        let mut adjustments = self.next_draw.adjustments.clone();
        if let Some(adjustments) = &mut adjustments {
            adjustments.pending = pending;
        }
        let mut draws = Vec::new();
        for offset in 0..=draft.len() {
            draws.push(Sampling { adjustments: adjustments.clone(), ..self.sampling(position + offset) });
            if let (Some(adjustments), Some(&token)) = (&mut adjustments, draft.get(offset)) {
                adjustments.add_to_reply(token);
            }
        }
        draws
    }

    /// Whether a draw depends on which tokens the reply has.
    pub(crate) fn has_penalties(&self) -> bool {
        self.next_draw
            .adjustments
            .as_ref()
            .is_some_and(|adjustments| adjustments.penalties != Penalties::NONE)
    }

    /// Whether a draw's mask is known only once the token before it is.
    pub(crate) fn is_constrained(&self) -> bool {
        !self.masks.is_fixed()
    }

    /// Waits until the next mask is built, so that [`draft_sampling`](Self::draft_sampling) has it.
    pub(crate) fn wait_for_mask(&mut self) {
        self.masks.wait();
    }

    /// Waits for the mask of the next token. An error must end the reply.
    pub(crate) fn next_mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        self.masks.next()
    }

    /// Chooses the token at `position` on the host, with its log-probabilities if they are wanted.
    pub(crate) fn choose(
        &mut self,
        mut logits: Vec<f32>,
        position: usize,
        scratch: &mut Vec<f32>,
    ) -> Result<(u32, Option<Logprobs>)> {
        let sampling = Sampling { mask: self.masks.next()?, ..self.sampling(position) };
        ensure!(all_finite(&logits), NOT_FINITE);
        let Some(count) = sampling.top_logprobs else {
            return Ok((draw(&mut logits, &sampling, scratch).context(NothingAllowed)?, None));
        };
        let token = draw(&mut logits.clone(), &sampling, scratch).context(NothingAllowed)?;
        Ok((token, Some(Logprobs::of(&logits, token, count))))
    }

    /// Explains why a device could choose no token at `position`: if one could be drawn from a row of zeros, then
    /// the model's logits were at fault.
    pub(crate) fn why_no_token(&self, position: usize, vocab: usize) -> Error {
        match draw(&mut vec![0.0; vocab], &self.sampling(position), &mut Vec::new()) {
            None => Error::msg(NothingAllowed),
            Some(_) => Error::msg(NOT_FINITE),
        }
    }

    /// Moves past a token of a reply that goes on.
    pub(crate) fn advance(&mut self, token: u32) {
        if let Some(adjustments) = &mut self.next_draw.adjustments {
            adjustments.add_to_reply(token);
        }
        self.masks.advance(token);
    }
}

/// The output function of SplitMix64, which gives unrelated keys for neighbouring seeds and positions.
pub(crate) fn split_mix(value: u64) -> u64 {
    let mut z = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
