//! The token budget of a step, and how it is shared among the running tasks.
//!
//! Every running task gets at least one row in every step, and prompts are cut into chunks that fill the
//! rest. This is the chunked prefill of [SARATHI](https://arxiv.org/abs/2308.16369): a long prompt never
//! stalls a reply.

use celer_core::KernelChoice;

use super::Scheduler;
use crate::task::Task;

/// While someone waits for a token, a step's rows are divided by this, so that the pauses stay short.
const SHORT_STEP_DIVISOR: usize = 2;
/// A short step has at least this many rows, because prefill is much slower in smaller chunks.
const MIN_SHORT_STEP_ROWS: usize = 64;
/// The oldest prompt is sure of the step's rows divided by this, so that shorter ones can't starve it.
const OLDEST_PROMPT_DIVISOR: usize = 4;

impl Scheduler {
    /// The most rows in the next step.
    pub(super) fn token_budget(&self) -> usize {
        if self.runner.kernel_choice() == KernelChoice::Decode {
            return self.runner.limits().decode_rows();
        }
        let full = self.runner.step_rows();
        let short = (full / SHORT_STEP_DIVISOR).max(MIN_SHORT_STEP_ROWS);
        // The replies' rows come out of the short step, because on a GPU one row past a round number costs a
        // whole tile. So a step is shortened only if that leaves half of it for prompts.
        if self.hold_replies || self.running.len() > short / 2 {
            return full;
        }
        let has_short_prompt = self.running.iter().any(|task| self.longest_chunk(task) <= short / 2);
        let has_long_prompt = self.running.iter().any(|task| self.longest_chunk(task) > full);
        if self.is_streaming() || (has_short_prompt && has_long_prompt) { short.min(full) } else { full }
    }

    /// The rows that are set aside for each running task. Each has one, then the oldest prompt has its share,
    /// and the rest go first to the tasks that are nearest to their next token.
    pub(super) fn share_rows(&self, budget: usize) -> Vec<usize> {
        let draft_tokens = self.draft_tokens_each();
        let wanted = |index: usize| {
            let task = &self.running[index];
            self.longest_chunk(task) + if task.sequence.is_replying() { draft_tokens } else { 0 }
        };
        let mut shares = vec![1; self.running.len()];
        let mut left = budget - self.running.len();

        if let Some(oldest) = self.running.iter().position(|task| self.longest_chunk(task) > 1) {
            let more = (wanted(oldest) - 1).min(budget / OLDEST_PROMPT_DIVISOR).min(left);
            shares[oldest] += more;
            left -= more;
        }
        let mut wanting_more: Vec<_> = (0..self.running.len()).filter(|&index| wanted(index) > 1).collect();
        wanting_more.sort_by_key(|&index| wanted(index));
        for index in wanting_more {
            let more = (wanted(index) - shares[index]).min(left);
            shares[index] += more;
            left -= more;
        }
        shares
    }

    /// The most of its own tokens that a task could run if it had a step to itself and rows were no object.
    fn longest_chunk(&self, task: &Task) -> usize {
        task.longest_chunk(self.runner.limits().outputs).min(self.chunk_limit(&task.sequence))
    }
}
