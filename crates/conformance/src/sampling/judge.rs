//! Decides whether a result is one that the definition of [`Sampling`] allows, give or take rounding.

use anyhow::{Result, ensure};
use celer_core::{Sampling, StepResult};

/// How far a device's sums and logarithms may stray from the host's.
const SLACK: f64 = 1e-4;

/// `logits` are the model's own. A pending token must have been added to the adjustments.
pub(super) fn judge(logits: &[f32], sampling: &Sampling, result: &StepResult) -> Result<()> {
    let right = if logits.iter().all(|logit| logit.is_finite()) {
        let mut adjusted = logits.to_vec();
        if let Some(adjustments) = &sampling.adjustments {
            adjustments.apply(&mut adjusted);
        }
        is_draw(&adjusted, sampling, result)
    } else {
        *result == StepResult::NoToken
    };
    let found = if let StepResult::Logits(_) = result { "logits".into() } else { format!("{result:?}") };
    ensure!(right, "{found} is no draw at {}", describe(sampling));
    ensure!(has_right_logprobs(logits, sampling, result), "{found} has the wrong log-probabilities");
    Ok(())
}

fn describe(Sampling { temperature, top_k, top_p, min_p, mask, adjustments, .. }: &Sampling) -> String {
    let mut text = format!("temperature {temperature}, top-k {top_k}, top-p {top_p}, min-p {min_p}");
    if mask.is_some() {
        text += ", masked";
    }
    if let Some(adjustments) = adjustments {
        text += &format!(", {} adjusted tokens, {:?}", adjustments.tokens().len(), adjustments.penalties);
    }
    text
}

/// The tokens that pass `keep`, from the greatest logit down. A tie goes to the lower id.
pub(super) fn ranked(logits: &[f32], keep: impl Fn(u32) -> bool) -> Vec<u32> {
    let mut tokens: Vec<_> = (0..logits.len() as u32).filter(|&token| keep(token)).collect();
    tokens.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    tokens
}

fn is_draw(adjusted: &[f32], sampling: &Sampling, result: &StepResult) -> bool {
    let ranked = ranked(adjusted, |token| sampling.allows(token) && adjusted[token as usize].is_finite());
    if ranked.is_empty() {
        return *result == StepResult::NoToken;
    }
    let Some(token) = result.token() else { return false };
    if sampling.temperature == 0.0 {
        return token == ranked[0];
    }
    let scaled = |token: u32| f64::from(adjusted[token as usize]) / f64::from(sampling.temperature);
    let score = |token: u32| scaled(token) + f64::from(sampling.noise(token));
    let descending: Vec<_> = ranked.iter().map(|&token| scaled(token)).collect();
    let [surely, perhaps] = [-SLACK, SLACK].map(|slack| &ranked[..kept(&descending, sampling, slack)]);
    perhaps.contains(&token) && surely.iter().all(|&rival| score(rival) <= score(token) + SLACK)
}

/// How many of the best scaled logits pass the filters, with their thresholds eased by `slack`.
fn kept(descending: &[f64], sampling: &Sampling, slack: f64) -> usize {
    let with_ties = |count: usize| {
        descending.partition_point(|&logit| logit >= descending[count.min(descending.len()) - 1])
    };
    let top = with_ties(if sampling.top_k == 0 { descending.len() } else { sampling.top_k as usize });
    let odds: Vec<_> = descending[..top].iter().map(|logit| (logit - descending[0]).exp()).collect();
    let (wanted, mut mass) = ((f64::from(sampling.top_p) + slack) * odds.iter().sum::<f64>(), 0.0);
    let nucleus = odds.iter().position(|odds| {
        mass += odds;
        mass >= wanted && sampling.top_p < 1.0
    });
    let likely = odds.partition_point(|&odds| odds >= f64::from(sampling.min_p) * (1.0 - slack));
    with_ties(nucleus.map_or(top, |last| last + 1)).min(likely)
}

fn has_right_logprobs(logits: &[f32], sampling: &Sampling, result: &StepResult) -> bool {
    let StepResult::TokenWithLogprobs { token, logprob, rank, top } = result else {
        return sampling.top_logprobs.is_none() || *result == StepResult::NoToken;
    };
    let Some(count) = sampling.top_logprobs else { return false };
    let ranked = ranked(logits, |_| true);
    let below_best = |token: u32| f64::from(logits[token as usize]) - f64::from(logits[ranked[0] as usize]);
    let log_mass = ranked.iter().map(|&token| below_best(token).exp()).sum::<f64>().ln();
    let is_close =
        |token: u32, logprob: f32| (below_best(token) - log_mass - f64::from(logprob)).abs() <= SLACK;
    is_close(*token, *logprob)
        && ranked.get((*rank as usize).wrapping_sub(1)) == Some(token)
        && top.iter().map(|(token, _)| token).eq(ranked.iter().take(count))
        && top.iter().all(|&(token, logprob)| is_close(token, logprob))
}

#[cfg(test)]
mod tests {
    use celer_core::{Adjustments, Penalties};

    use super::*;

    #[test]
    fn a_missed_penalty_and_wrong_logprobs_are_refused() {
        let probabilities = [0.125_f32, 0.5, 0.375];
        let logprobs = probabilities.map(f32::ln);
        let logits = logprobs.map(|logprob| logprob + 3.0);
        let mut adjustments = Adjustments::new(Penalties { presence: 1.0, ..Penalties::NONE }, &[], &[]);
        adjustments.add_to_reply(1);
        let sampling = Sampling { adjustments: Some(adjustments), top_logprobs: Some(1), ..Sampling::GREEDY };
        let accepts = |token, logprob, best: u32| {
            let top = vec![(best, logprobs[best as usize])];
            let rank = [3, 1, 2][token as usize];
            judge(&logits, &sampling, &StepResult::TokenWithLogprobs { token, logprob, rank, top }).is_ok()
        };

        assert!(accepts(2, logprobs[2], 1));
        assert!(!accepts(1, logprobs[1], 1), "the penalty was missed");
        assert!(!accepts(2, logprobs[2] + 0.01, 1), "the token's log-probability is wrong");
        assert!(!accepts(2, logprobs[2], 2), "the likeliest token was found after the penalty");
        assert!(judge(&logits, &sampling, &StepResult::Token(2)).is_err());
    }
}
