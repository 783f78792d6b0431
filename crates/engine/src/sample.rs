//! Draws a token from a row of logits on the host, as [`Sampling`] defines, without sorting the row.

use celer_core::Sampling;

use crate::Logprobs;

/// Just above the greatest value of [`Sampling::noise`].
const MAX_NOISE: f32 = 16.7;

/// The winner, or `None` if no token is allowed. Overwrites `logits`; `scratch` only saves an allocation.
pub(crate) fn draw(logits: &mut [f32], sampling: &Sampling, scratch: &mut Vec<f32>) -> Option<u32> {
    if sampling.mask.is_some() {
        let dropped = logits.iter_mut().zip(0..).filter(|&(_, token)| !sampling.allows(token));
        dropped.for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
    }
    let greatest = max(logits);
    if greatest == f32::NEG_INFINITY {
        return None;
    }
    let top = greatest / sampling.temperature;
    if !top.is_finite() {
        return logits.iter().position(|&logit| logit == greatest).map(|token| token as u32);
    }
    logits.iter_mut().for_each(|logit| *logit /= sampling.temperature);

    let floor = floor(logits, top, sampling, scratch);
    let (mut winner, mut best) = (None, f32::NEG_INFINITY);
    for (&logit, token) in logits.iter().zip(0..) {
        // The noise costs two logarithms, and most tokens could not win with any.
        if logit >= floor && logit + MAX_NOISE > best {
            let score = logit + sampling.noise(token);
            if score > best {
                (winner, best) = (Some(token), score);
            }
        }
    }
    winner
}

/// The greatest value, in lanes that the compiler can vectorise.
fn max(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for chunk in chunks {
        lanes = std::array::from_fn(|i| if chunk[i] > lanes[i] { chunk[i] } else { lanes[i] });
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The lowest scaled logit that `top_k`, `top_p` and `min_p` all keep.
fn floor(logits: &[f32], top: f32, sampling: &Sampling, kept: &mut Vec<f32>) -> f32 {
    let mut floor = f32::NEG_INFINITY;
    let k = sampling.top_k as usize;
    if (1..logits.len()).contains(&k) {
        floor = kth_greatest(logits, k, kept);
    }
    if sampling.top_p < 1.0 {
        kept.clear();
        kept.extend(logits.iter().filter(|&&logit| logit >= floor));
        floor = nucleus_floor(kept, top, sampling.top_p);
    }
    floor.max(top + sampling.min_p.ln())
}

/// One pass that keeps a few times `k` candidates, and raises its bar whenever they fill up.
fn kth_greatest(logits: &[f32], k: usize, kept: &mut Vec<f32>) -> f32 {
    let prune = |kept: &mut Vec<f32>| {
        kept.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a));
        kept.truncate(k);
        kept[k - 1]
    };
    kept.clear();
    kept.extend(&logits[..k]);
    let mut bar = prune(kept);
    for &logit in &logits[k..] {
        if logit > bar {
            kept.push(logit);
            if kept.len() == 4 * k {
                bar = prune(kept);
            }
        }
    }
    prune(kept)
}

/// The lowest of the fewest logits that hold `share` of the probability, by halving around the median.
fn nucleus_floor(kept: &mut Vec<f32>, top: f32, share: f32) -> f32 {
    let mass = |logits: &[f32]| logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>();
    let total = mass(kept);
    // All the tokens below this level together hold less than what may be dropped.
    let negligible = top + (total * f64::from(1.0 - share) / kept.len() as f64).ln() as f32 - 1.0;
    kept.retain(|&logit| logit >= negligible);

    let (mut rest, mut missing) = (&mut kept[..], total * f64::from(share));
    while rest.len() > 1 {
        let half = rest.len() / 2;
        rest.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (upper, lower) = rest.split_at_mut(half);
        let upper_mass = mass(upper);
        if upper_mass >= missing {
            rest = upper;
        } else {
            (rest, missing) = (lower, missing - upper_mass);
        }
    }
    rest[0]
}

impl Logprobs {
    /// Those of `token` and of the `count` likeliest tokens, from a row of finite logits.
    pub fn of(logits: &[f32], token: u32, count: usize) -> Self {
        let greatest = max(logits);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - greatest).exp())).sum();
        let logprob = |logit: f32| (f64::from(logit - greatest) - sum.ln()) as f32;
        let mut top = Vec::new();
        if let count @ 1.. = count.min(logits.len()) {
            let bar = kth_greatest(logits, count, &mut Vec::new());
            top.extend((0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= bar));
            top.sort_by(|a, b| b.1.total_cmp(&a.1));
            top.truncate(count);
            top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
        }
        Self { chosen: logprob(logits[token as usize]), top }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The definition, followed word for word with a sort.
    fn by_sorting(logits: &[f32], sampling: &Sampling) -> Option<u32> {
        let scale = if sampling.temperature == 0.0 { 1.0 } else { sampling.temperature };
        let allowed = (0..).zip(logits).filter(|&(token, _)| sampling.allows(token));
        let mut kept: Vec<_> = allowed.map(|(token, logit)| (token, logit / scale)).collect();
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));
        let &(first, top) = kept.first()?;
        if sampling.temperature == 0.0 {
            return Some(first);
        }
        if let Some(&(_, floor)) = kept.get((sampling.top_k as usize).wrapping_sub(1)) {
            kept.retain(|&(_, logit)| logit >= floor);
        }
        let weight = |&(_, logit): &(u32, f32)| f64::from((logit - top).exp());
        let mut missing = kept.iter().map(weight).sum::<f64>() * f64::from(sampling.top_p);
        let last = kept.iter().find(|entry| {
            missing -= weight(entry);
            missing <= 0.0 && sampling.top_p < 1.0
        });
        let floor = last.map_or(f32::MIN, |&(_, logit)| logit).max(top + sampling.min_p.ln());
        let scores =
            kept.iter().filter(|entry| entry.1 >= floor).map(|&(id, x)| (id, x + sampling.noise(id)));
        scores.min_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))).map(|(token, _)| token)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn a_draw_matches_the_definition(
            // Few distinct values, so that ties are common.
            logits in prop::collection::vec((-20..20i8).prop_map(|x| f32::from(x) / 4.0), 1..200),
            temperature in prop::sample::select(vec![0.0, 0.05, 0.7, 1.0, 5.0]),
            top_k in prop::sample::select(vec![0, 1, 3, 40, 1000]),
            top_p in prop::sample::select(vec![0.0, 0.31, 0.93, 1.0]),
            min_p in prop::sample::select(vec![0.0, 0.07, 1.0]),
            key: u64,
            mask in prop::option::of(prop::collection::vec(any::<u32>(), 0..8)),
        ) {
            let sampling = Sampling { temperature, top_k, top_p, min_p, key, mask: mask.map(Into::into) };
            let drawn = draw(&mut logits.clone(), &sampling, &mut Vec::new());
            prop_assert_eq!(drawn, by_sorting(&logits, &sampling));
        }
    }

    #[test]
    fn logprobs_are_the_log_softmax_with_ties_by_id() {
        let logits = [1.0f32, 4.0, 2.0, 1.0].map(|weight| weight.ln() + 30.0);
        let Logprobs { chosen, top } = Logprobs::of(&logits, 3, 3);
        assert_eq!(top.iter().map(|&(token, _)| token).collect::<Vec<_>>(), [1, 2, 0]);
        assert!((chosen.exp() - 0.125).abs() < 1e-6 && (top[0].1.exp() - 0.5).abs() < 1e-6);
    }
}
