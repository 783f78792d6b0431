//! The greedy choice of a token.

use celer_core::Sampling;

/// As many tokens as one word of a mask covers.
const RUN: usize = 32;

/// The allowed token with the greatest logit, unless there is none or a logit is not finite.
pub(crate) fn choose(logits: &[f32], sampling: &Sampling) -> Option<u32> {
    let (mut best, mut chosen) = (f32::NEG_INFINITY, None);
    for (run, first) in logits.chunks(RUN).zip((0..).step_by(RUN)) {
        // This test has no branch, so it vectorises, and few runs fail it.
        if run.iter().fold(true, |no_better, &logit| no_better & (logit <= best) & (logit >= f32::MIN)) {
            continue;
        }
        for (&logit, token) in run.iter().zip(first..) {
            if !logit.is_finite() {
                return None;
            }
            if logit > best && sampling.allows(token) {
                (best, chosen) = (logit, Some(token));
            }
        }
    }
    chosen
}
