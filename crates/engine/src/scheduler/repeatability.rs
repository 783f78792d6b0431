//! Cuts sequences into steps in such a way that a repeated request is computed as it was the first time.
//!
//! On a GPU, a row's bits depend on the size of its step. A repeat takes its prompt from the prefix cache up
//! to the resume point, and computes the rest in a small step. So the first run ends a chunk there too, and
//! from then on the two runs have the same state and the same steps:
//!
//! ```text
//!                                      resume point
//!                                           v
//!   blocks      |      |      |      |      |      |
//!   first run   [ chunk       ][ chunk     ][ rest ][.][.][.]
//!   repeat       from the prefix cache      [ rest ][.][.][.]
//! ```
//!
//! That holds only while nothing else shares those steps. In deterministic mode, prompts always go through
//! prefill's kernels and replies through decode's, in steps that take turns. Then no cut and no neighbour
//! changes a bit.

use celer_core::{BATCH_INVARIANT_ROWS, KernelChoice};

use super::Scheduler;
use crate::options::Repeatability;
use crate::sequence::Sequence;

impl Scheduler {
    /// The choices of kernels to try for the next step, until one finds work.
    pub(super) fn kernel_choices(&self) -> &'static [KernelChoice] {
        match (self.repeatability, self.runner.kernel_choice()) {
            (Repeatability::Inherent | Repeatability::WhenAlone, _) => &[KernelChoice::BySize],
            (Repeatability::Deterministic, KernelChoice::Prefill) => {
                &[KernelChoice::Decode, KernelChoice::Prefill]
            }
            (Repeatability::Deterministic, _) => &[KernelChoice::Prefill, KernelChoice::Decode],
        }
    }

    /// The most tokens that a sequence may run in the step that is being planned. That is zero if the step's
    /// kernels are not for it.
    pub(super) fn chunk_limit(&self, sequence: &Sequence) -> usize {
        let computed = sequence.lease.computed();
        let prompt_left = sequence.usage.prompt_tokens.saturating_sub(computed);
        match self.runner.kernel_choice() {
            KernelChoice::Prefill => prompt_left,
            KernelChoice::Decode if prompt_left > 0 => 0,
            // After a preemption, a reply is computed again by the kernels that first computed it.
            KernelChoice::Decode => BATCH_INVARIANT_ROWS,
            KernelChoice::BySize if self.stops_at_resume_point(sequence) => {
                sequence.lease.resume_point() - computed
            }
            KernelChoice::BySize => usize::MAX,
        }
    }

    /// Stopping costs a step, so it is done only where it makes a reply repeatable.
    fn stops_at_resume_point(&self, sequence: &Sequence) -> bool {
        let is_other_reply = |other: &Sequence| other.id != sequence.id && other.is_replying();
        self.repeatability == Repeatability::WhenAlone
            && sequence.has_fixed_draws
            && sequence.lease.computed() < sequence.lease.resume_point()
            && !self.running.iter().any(|task| is_other_reply(&task.sequence))
    }
}
