//! One request's way of choosing tokens: its random stream, penalties, biases and constraint.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Error, Result, ensure};
use celer_core::Sampling;

use crate::sample::draw;
use crate::{Constraint, Logprobs, Request, SamplingOptions};

pub(crate) const NOT_FINITE: &str = "the model gave logits that are not finite; its weights may be damaged, so \
                                     fetch them again, or try f32 precision";

/// The error of a request whose own settings leave no token to choose.
#[derive(Debug)]
pub struct NothingAllowed;

impl fmt::Display for NothingAllowed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the constraint and the logit biases allow no token here; loosen them")
    }
}

/// Below this temperature, the noise is lost in the rounding of the scaled logits.
const COLDEST: f32 = 1e-5;

pub(crate) struct Sampler {
    options: SamplingOptions,
    seed: u64,
    /// With the mask for the next token.
    next: Sampling,
    /// Only with a penalty: how often each token is in the reply, which is zero for those of the prompt.
    seen: Option<HashMap<u32, u32>>,
    logprobs: Option<usize>,
    constraint: Option<Box<dyn Constraint>>,
}

impl Sampler {
    /// Takes the request's sampling options and constraint.
    pub(crate) fn new(request: &mut Request) -> Result<Self> {
        let options = std::mem::take(&mut request.sampling);
        let SamplingOptions { temperature, top_k, top_p, min_p, .. } = options;
        let mut next = Sampling::GREEDY;
        if temperature >= COLDEST {
            next = Sampling { temperature, top_k, top_p, min_p, ..next };
        }
        let mut constraint = request.constraint.take();
        if let Some(constraint) = &mut constraint {
            next.mask = constraint.mask()?;
        }
        constraint.take_if(|constraint| constraint.is_fixed());
        Ok(Self {
            seed: options.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
            seen: options.has_penalties().then(|| request.prompt.iter().map(|&id| (id, 0)).collect()),
            logprobs: request.logprobs,
            options,
            next,
            constraint,
        })
    }

    /// The draw of the token at `position`.
    pub(crate) fn sampling(&self, position: usize) -> Sampling {
        Sampling { key: mix(mix(self.seed) ^ position as u64), ..self.next.clone() }
    }

    /// Whether a draw takes more than [`Sampling`] can say.
    pub(crate) fn needs_logits(&self) -> bool {
        self.seen.is_some() || self.logprobs.is_some() || !self.options.logit_bias.is_empty()
    }

    /// Whether a draw's settings are known only once the token before it is.
    pub(crate) fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    /// Chooses the token at `position` on the host.
    pub(crate) fn choose(
        &self,
        mut logits: Vec<f32>,
        position: usize,
        scratch: &mut Vec<f32>,
    ) -> Result<(u32, Option<Logprobs>)> {
        ensure!(all_finite(&logits), NOT_FINITE);
        let original = self.logprobs.map(|count| (logits.clone(), count));
        self.adjust(&mut logits);
        let token = draw(&mut logits, &self.sampling(position), scratch).context(NothingAllowed)?;
        Ok((token, original.map(|(logits, count)| Logprobs::of(&logits, token, count))))
    }

    fn adjust(&self, logits: &mut [f32]) {
        let SamplingOptions { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.options;
        for &(token, bias) in &self.options.logit_bias {
            logits[token as usize] = (logits[token as usize] + bias).min(f32::MAX);
        }
        for (&token, &count) in self.seen.iter().flatten() {
            let logit = &mut logits[token as usize];
            if logit.is_finite() {
                let scaled =
                    if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
                let penalty =
                    if count > 0 { presence_penalty + frequency_penalty * count as f32 } else { 0.0 };
                // Clamped twice, so that absurd penalties give neither infinity nor NaN.
                *logit = (scaled.clamp(f32::MIN, f32::MAX) - penalty).clamp(f32::MIN, f32::MAX);
            }
        }
    }

    /// Why a device could choose no token.
    pub(crate) fn no_token(&self) -> Error {
        let allows_none = self.next.mask.as_ref().is_some_and(|mask| mask.iter().all(|&word| word == 0));
        if allows_none { Error::msg(NothingAllowed) } else { Error::msg(NOT_FINITE) }
    }

    /// Moves past a token of a reply that goes on.
    pub(crate) fn accept(&mut self, token: u32) -> Result<()> {
        if let Some(seen) = &mut self.seen {
            *seen.entry(token).or_default() += 1;
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
            self.next.mask = constraint.mask()?;
        }
        self.constraint.take_if(|constraint| constraint.is_fixed());
        Ok(())
    }
}

/// It does not stop early, so that the compiler can vectorise it.
pub(crate) fn all_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
}

/// SplitMix64's output function, so that neighbouring seeds and positions give unrelated keys.
fn mix(value: u64) -> u64 {
    let mut z = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}
