//! Draws a token from a row of logits on the host, as [`Sampling`] defines it.
//!
//! It uses the [Gumbel-max trick](https://arxiv.org/abs/1411.0030): the token with the greatest logit plus
//! Gumbel noise is a sample from the softmax. Top-k, top-p and min-p each come down to a threshold on the
//! logits, so the row is never sorted.

use celer_core::Sampling;

use super::logits::{greatest, kth_greatest};

/// Just above the greatest value of [`Sampling::noise`].
const MAX_NOISE: f32 = 16.7;

/// The token that is drawn, or `None` if none is allowed. It overwrites `logits`, and `scratch` is working
/// space. The host has seen every token before, so the adjustments have no pending one.
pub(crate) fn draw(logits: &mut [f32], sampling: &Sampling, scratch: &mut Vec<f32>) -> Option<u32> {
    if let Some(adjustments) = &sampling.adjustments {
        adjustments.apply(logits);
    }
    if sampling.mask.is_some() {
        apply_mask(logits, sampling);
    }
    let greatest = greatest(logits);
    if greatest == f32::NEG_INFINITY {
        return None;
    }
    let scaled_greatest = greatest / sampling.temperature;
    if !scaled_greatest.is_finite() {
        // The temperature is zero, or as good as zero, so the draw is greedy.
        return logits.iter().position(|&logit| logit == greatest).map(|token| token as u32);
    }
    for logit in logits.iter_mut() {
        *logit /= sampling.temperature;
    }
    let threshold = threshold(logits, scaled_greatest, sampling, scratch);
    gumbel_max(logits, threshold, sampling)
}

fn apply_mask(logits: &mut [f32], sampling: &Sampling) {
    for (logit, token) in logits.iter_mut().zip(0..) {
        if !sampling.allows(token) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

/// Of the tokens whose logit reaches `threshold`, the one with the greatest logit plus noise.
fn gumbel_max(logits: &[f32], threshold: f32, sampling: &Sampling) -> Option<u32> {
    let mut winner = None;
    let mut best_score = f32::NEG_INFINITY;
    for (&logit, token) in logits.iter().zip(0..) {
        // The noise costs two logarithms, and most tokens could not win with any noise.
        if logit >= threshold && logit + MAX_NOISE > best_score {
            let score = logit + sampling.noise(token);
            if score > best_score {
                winner = Some(token);
                best_score = score;
            }
        }
    }
    winner
}

/// The lowest logit that top-k, top-p and min-p all keep.
fn threshold(logits: &[f32], greatest: f32, sampling: &Sampling, scratch: &mut Vec<f32>) -> f32 {
    let mut threshold = f32::NEG_INFINITY;
    let top_k = sampling.top_k as usize;
    if (1..logits.len()).contains(&top_k) {
        threshold = kth_greatest(logits, top_k, scratch);
    }
    if sampling.top_p < 1.0 {
        scratch.clear();
        scratch.extend(logits.iter().filter(|&&logit| logit >= threshold));
        threshold = top_p_threshold(scratch, greatest, sampling.top_p);
    }
    let min_p_threshold = greatest + sampling.min_p.ln();
    threshold.max(min_p_threshold)
}

/// The lowest of the fewest logits that together hold `top_p` of the probability. It reorders and thins
/// `logits`.
fn top_p_threshold(logits: &mut Vec<f32>, greatest: f32, top_p: f32) -> f32 {
    let mass = |logits: &[f32]| logits.iter().map(|logit| f64::from((logit - greatest).exp())).sum::<f64>();
    let total_mass = mass(logits);
    // All the tokens below this level together hold less than the mass that may be dropped.
    let droppable_each = total_mass * f64::from(1.0 - top_p) / logits.len() as f64;
    let negligible = greatest + droppable_each.ln() as f32 - 1.0;
    logits.retain(|&logit| logit >= negligible);

    // Split the candidates at their median, and go on in the half where the mass reaches its target.
    let mut candidates = &mut logits[..];
    let mut missing_mass = total_mass * f64::from(top_p);
    while candidates.len() > 1 {
        let half = candidates.len() / 2;
        candidates.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (upper, lower) = candidates.split_at_mut(half);
        let upper_mass = mass(upper);
        if upper_mass >= missing_mass {
            candidates = upper;
        } else {
            candidates = lower;
            missing_mass -= upper_mass;
        }
    }
    candidates[0]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    struct Candidate {
        token: u32,
        logit: f32,
    }

    /// The definition, followed word for word with a sort.
    fn draw_by_sorting(logits: &[f32], sampling: &Sampling) -> Option<u32> {
        let is_greedy = sampling.temperature == 0.0;
        let scale = if is_greedy { 1.0 } else { sampling.temperature };
        let mut kept = Vec::new();
        for (token, logit) in (0..).zip(logits) {
            if sampling.allows(token) {
                kept.push(Candidate { token, logit: logit / scale });
            }
        }
        kept.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        let greatest = kept.first()?.logit;
        if is_greedy {
            return Some(kept[0].token);
        }

        let top_k = sampling.top_k as usize;
        if (1..=kept.len()).contains(&top_k) {
            let threshold = kept[top_k - 1].logit;
            kept.retain(|candidate| candidate.logit >= threshold);
        }
        if sampling.top_p < 1.0 {
            let mass = |candidate: &Candidate| f64::from((candidate.logit - greatest).exp());
            let mut missing = kept.iter().map(mass).sum::<f64>() * f64::from(sampling.top_p);
            let mut threshold = f32::MIN;
            for candidate in &kept {
                missing -= mass(candidate);
                if missing <= 0.0 {
                    threshold = candidate.logit;
                    break;
                }
            }
            kept.retain(|candidate| candidate.logit >= threshold);
        }
        kept.retain(|candidate| candidate.logit >= greatest + sampling.min_p.ln());

        let score = |candidate: &Candidate| candidate.logit + sampling.noise(candidate.token);
        kept.sort_by(|a, b| score(b).total_cmp(&score(a)).then(a.token.cmp(&b.token)));
        Some(kept[0].token)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn a_draw_matches_the_definition(
            // There are few distinct values, so that ties are common.
            logits in prop::collection::vec((-20..20i8).prop_map(|x| f32::from(x) / 4.0), 1..200),
            temperature in prop::sample::select(vec![0.0, 0.05, 0.7, 1.0, 5.0]),
            top_k in prop::sample::select(vec![0, 1, 3, 40, 1000]),
            top_p in prop::sample::select(vec![0.0, 0.31, 0.93, 1.0]),
            min_p in prop::sample::select(vec![0.0, 0.07, 1.0]),
            key: u64,
            mask in prop::option::of(prop::collection::vec(any::<u32>(), 0..8)),
        ) {
            let mask = mask.map(Into::into);
            let sampling = Sampling { temperature, top_k, top_p, min_p, key, mask, ..Sampling::GREEDY };
            let drawn = draw(&mut logits.clone(), &sampling, &mut Vec::new());
            prop_assert_eq!(drawn, draw_by_sorting(&logits, &sampling));
        }
    }
}
