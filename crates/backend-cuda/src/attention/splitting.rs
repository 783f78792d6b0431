//! How the kernels for short spans divide a row's keys among blocks.

use celer_core::{BATCH_INVARIANT_ROWS, KernelChoice, Plan};
use celer_gpu_kernels::StepShape;

const MAX_SPLITS: usize = 64;
/// The splits of every row when the step's size may not decide them. More would suit a row that is alone, and fewer a
/// crowd.
const FIXED_SPLITS: usize = 4;

/// How many blocks the keys of one row and group of query heads are split among, so that the GPU is full.
pub(super) struct Splitting {
    pub(super) processors: usize,
    pub(super) groups: usize,
}

/// How one step divides the keys of each row and group.
pub(super) struct Split {
    /// The most ranges that are attended to apart. This settles the order of the sums.
    pub(super) splits: usize,
    /// The blocks that those are worth.
    pub(super) shares: usize,
}

impl Splitting {
    pub(super) fn for_step(&self, step: &StepShape) -> Split {
        let shares = self.shares(step.short_rows, step.runs == 0);
        match step.kernel_choice {
            KernelChoice::Decode => Split { splits: FIXED_SPLITS, shares: shares.min(FIXED_SPLITS) },
            // A few rows are split as one row is, so that their results are bit-identical to its.
            _ if step.short_rows <= BATCH_INVARIANT_ROWS => Split { splits: self.for_one_row(), shares },
            _ => Split { splits: shares, shares },
        }
    }

    fn for_one_row(&self) -> usize {
        (self.processors / self.groups).clamp(1, MAX_SPLITS)
    }

    /// A step that only decodes is likely to run in the megakernel, which has one block on each SM.
    fn shares(&self, rows: usize, only_decodes: bool) -> usize {
        let blocks_per_sm = if only_decodes { 1 } else { 2 };
        (blocks_per_sm * self.processors / (rows * self.groups)).clamp(1, self.for_one_row())
    }

    /// The most splits, over all its rows, of any step that is split at all.
    pub(super) fn max_row_splits(&self, plan: &Plan) -> usize {
        let of_few_rows = plan.limits.rows.min(BATCH_INVARIANT_ROWS) * self.for_one_row();
        let by_size = of_few_rows.max(2 * self.processors / self.groups);
        if plan.deterministic { by_size.max(plan.limits.decode_rows() * FIXED_SPLITS) } else { by_size }
    }
}
