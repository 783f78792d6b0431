//! Scans of a row of logits. A row is as long as the vocabulary, so each of these makes one pass and no sort.

/// What to tell the user when a row is not [`all_finite`].
pub(crate) const NOT_FINITE: &str = "the model gave logits that are not finite; its weights may be damaged, \
                                     so fetch them again, or try f32 precision";

/// The independent maximums that [`greatest`] keeps, so that the compiler can vectorise it.
const LANES: usize = 16;
/// [`kth_greatest`] gathers up to this many times `k` candidates before it prunes them.
const CANDIDATES_PER_KEPT: usize = 4;

/// Whether no logit is infinite or NaN. It does not stop early, so that the compiler can vectorise it.
pub(crate) fn all_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
}

pub(super) fn greatest(logits: &[f32]) -> f32 {
    let (chunks, rest) = logits.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| if chunk[lane] > lanes[lane] { chunk[lane] } else { lanes[lane] });
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The `k`th greatest logit, counting from one. `candidates` is working space.
pub(super) fn kth_greatest(logits: &[f32], k: usize, candidates: &mut Vec<f32>) -> f32 {
    candidates.clear();
    candidates.extend(&logits[..k]);
    let mut threshold = keep_greatest(candidates, k);
    for &logit in &logits[k..] {
        if logit > threshold {
            candidates.push(logit);
            if candidates.len() == CANDIDATES_PER_KEPT * k {
                threshold = keep_greatest(candidates, k);
            }
        }
    }
    keep_greatest(candidates, k)
}

/// Drops all but the `k` greatest values, and returns the least of those.
fn keep_greatest(values: &mut Vec<f32>, k: usize) -> f32 {
    values.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a));
    values.truncate(k);
    values[k - 1]
}
