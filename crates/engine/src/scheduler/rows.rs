//! Shares a step's rows among the running sequences.

use super::Scheduler;
use crate::sequence::Sequence;

/// While someone waits for a token, steps are cut to this fraction of the rows, so that the pauses stay short.
const SHORT_STEP: usize = 2;
/// But no fewer rows than this, below which a prompt is read much more slowly.
const MIN_SHORT_ROWS: usize = 64;
/// The oldest prompt is sure of this fraction of the rows, so that shorter ones can't starve it.
const OLDEST_SHARE: usize = 4;

impl Scheduler {
    /// The most rows in the next step.
    pub(super) fn row_budget(&self) -> usize {
        let full = self.limits.rows;
        let short = (full / SHORT_STEP).max(MIN_SHORT_ROWS);
        let any_unfed = |test: &dyn Fn(usize) -> bool| self.running.iter().map(Sequence::unfed).any(test);
        let is_overtaking = any_unfed(&|unfed| unfed <= short / 2) && any_unfed(&|unfed| unfed > full);
        let is_streaming = self.running.iter().any(Sequence::is_replying);
        // The replies' rows come out of the short step: on a GPU, one row past a round number costs a whole tile.
        let leaves_prompts_half = self.running.len() <= short / 2;
        if (is_streaming || is_overtaking) && leaves_prompts_half && !self.hold_replies {
            short.min(full)
        } else {
            full
        }
    }

    /// The rows that are set aside for each running sequence. Each has at least one, and after the oldest
    /// prompt's share, those that are nearest to their next token come first.
    pub(super) fn share_rows(&self, rows: usize) -> Vec<usize> {
        let wanted = |index: usize| match &self.running[index] {
            sequence if sequence.is_replying() => sequence.unfed() + self.draft_rows(),
            sequence => sequence.unfed(),
        };
        let (mut shares, mut left) = (vec![1; self.running.len()], rows - self.running.len());
        let mut give = |index: usize, most: usize| {
            let more = wanted(index).saturating_sub(shares[index]).min(most).min(left);
            shares[index] += more;
            left -= more;
        };
        if let Some(oldest) = self.running.iter().position(|sequence| sequence.unfed() > 1) {
            give(oldest, rows / OLDEST_SHARE);
        }
        let mut hungry = Vec::from_iter((0..self.running.len()).filter(|&index| wanted(index) > 1));
        hungry.sort_by_key(|&index| wanted(index));
        hungry.into_iter().for_each(|index| give(index, usize::MAX));
        shares
    }
}
