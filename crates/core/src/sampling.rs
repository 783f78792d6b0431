//! How a token is drawn from a row of logits, stated once so that the host and devices agree.

use std::sync::Arc;

use crate::{AdjustedToken, Adjustments};

/// The settings for one draw.
///
/// The adjustments apply first. Tokens that they ban or that are outside the mask are dropped, and the other
/// logits are divided by the temperature. `top_k`, then `top_p` over what is left, then `min_p` each keep the
/// tokens at or above some logit, so ties stay together. The winner has the greatest scaled logit plus
/// [noise](Self::noise), and a tie goes to the lower id. That is a draw from the softmax which needs neither a
/// sort nor a running sum.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Zero takes the greatest logit.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// Decides the noise. It should follow from the request's seed and the position alone.
    pub key: u64,
    /// Token `t` is allowed if bit `t % 32` of word `t / 32` exists and is set.
    pub mask: Option<Arc<[u32]>>,
    pub adjustments: Option<Adjustments>,
    /// Asks for the token's log-probability, and those of this many of the likeliest tokens. They are the
    /// model's own, so none of the other settings changes them.
    pub top_logprobs: Option<usize>,
}

impl Sampling {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        key: 0,
        mask: None,
        adjustments: None,
        top_logprobs: None,
    };

    /// Whether it asks for no more than the allowed token with the greatest of the model's own logits.
    pub fn is_argmax(&self) -> bool {
        self.temperature == 0.0 && self.adjustments.is_none() && self.top_logprobs.is_none()
    }

    pub fn adjusted_tokens(&self) -> &[AdjustedToken] {
        self.adjustments.as_ref().map_or(&[], Adjustments::tokens)
    }

    pub fn allows(&self, token: u32) -> bool {
        let word = |mask: &Arc<[u32]>| mask.get(token as usize / 32).copied().unwrap_or(0);
        self.mask.as_ref().is_none_or(|mask| word(mask) >> (token % 32) & 1 == 1)
    }

    /// A standard Gumbel variate for `token`, from the SplitMix64 stream that starts at the key.
    pub fn noise(&self, token: u32) -> f32 {
        let mut z = self.key.wrapping_add((u64::from(token) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        // 23 bits and a half are exact in f32, so the uniform is never 0 or 1.
        let uniform = ((z >> 41) as f32 + 0.5) / (1 << 23) as f32;
        -(-uniform.ln()).ln()
    }
}
