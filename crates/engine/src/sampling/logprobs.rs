//! The log-probabilities that a reply can report with each token.

use super::logits::{greatest, kth_greatest};

/// Natural-log probabilities under the model itself, before any bias, penalty, mask or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The log-probability of the token that was chosen.
    pub chosen: f32,
    /// That token's place among all of them by likelihood, from one. A tie goes to the lower id.
    pub rank: u32,
    /// The likeliest tokens with their log-probabilities, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The log-probabilities of `token` and of the `count` likeliest tokens, from a row of finite logits.
    pub fn of(logits: &[f32], token: u32, count: usize) -> Self {
        let greatest = greatest(logits);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - greatest).exp())).sum();
        let logprob = |token: u32| (f64::from(logits[token as usize] - greatest) - sum.ln()) as f32;
        let top = likeliest(logits, count).into_iter().map(|token| (token, logprob(token))).collect();
        let (lower_ids, own) = (&logits[..token as usize], logits[token as usize]);
        let likelier = logits.iter().filter(|&&logit| logit > own).count();
        let tied = lower_ids.iter().filter(|&&logit| logit == own).count();
        Self { chosen: logprob(token), rank: (1 + likelier + tied) as u32, top }
    }
}

/// The `count` tokens with the greatest logits, best first. A tie goes to the lower id.
fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let count = count.min(logits.len());
    if count == 0 {
        return Vec::new();
    }
    let threshold = kth_greatest(logits, count, &mut Vec::new());
    let mut tokens = Vec::new();
    for (token, &logit) in (0..).zip(logits) {
        if logit >= threshold {
            tokens.push(token);
        }
    }
    tokens.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    tokens.truncate(count);
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logprobs_are_the_log_softmax_with_ties_by_id() {
        let logits = [1.0f32, 4.0, 2.0, 1.0].map(|weight| weight.ln() + 30.0);
        let Logprobs { chosen, rank, top } = Logprobs::of(&logits, 3, 3);
        let (tokens, logprobs): (Vec<u32>, Vec<f32>) = top.into_iter().unzip();
        assert_eq!(tokens, [1, 2, 0]);
        assert_eq!(rank, 4);
        assert!((logprobs[0].exp() - 0.5).abs() < 1e-6);
        assert!((chosen.exp() - 0.125).abs() < 1e-6);
    }
}
