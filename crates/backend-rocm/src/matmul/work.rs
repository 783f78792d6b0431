//! How a step's items are divided among the blocks of a matmul. work.cuh describes both ways.

use celer_gpu_kernels::{Address, DeviceStep, Launch, SlotsArg, kernel_file, kernel_struct};

use super::call::MatmulCall;

const GROUPING_THREADS: usize = 256;

kernel_struct! {
    pub(super) struct WorkArg as Work {
        /// Each expert's list of items, or null if the batches are slots.
        lists: Address as "u32*",
        /// The rows of the step.
        rows: i32,
    }

    struct GroupByExpertArgs {
        slots: SlotsArg,
        work: WorkArg,
    }
}

/// A step's items, in batches that each take one layer of a kernel's grid.
pub(super) struct Work {
    pub(super) arg: WorkArg,
    /// Each batch is an expert's items, rather than one slot of every row.
    pub(super) is_by_expert: bool,
    pub(super) batches: usize,
    /// The items in a batch. Only the GPU knows how many each expert has, so for experts this is the mean.
    pub(super) batch_items: usize,
}

impl Work {
    pub(super) fn by_slot(call: &MatmulCall, step: &DeviceStep) -> Self {
        let rows = call.rows(step);
        let arg = WorkArg { lists: Address::NULL, rows: rows as i32 };
        Self { arg, is_by_expert: false, batches: call.slots(), batch_items: rows }
    }

    /// Adds the launch that lists each expert's items in the workspace.
    pub(super) fn by_expert(call: &MatmulCall, step: &DeviceStep, out: &mut Vec<Launch>) -> Self {
        let rows = call.rows(step);
        let experts = call.operands.matrix.count;
        let arg = WorkArg { lists: step.workspace, rows: rows as i32 };

        let kernel = call
            .kernel(kernel_file!("group_by_expert.hip"), "group_by_expert")
            .define("BY_EXPERT", true)
            .define("THREADS", GROUPING_THREADS);
        let args = GroupByExpertArgs { slots: call.operands.slots, work: arg };
        out.push(kernel.launch([experts, 1, 1], GROUPING_THREADS).args(args));

        Self {
            arg,
            is_by_expert: true,
            batches: experts,
            batch_items: (rows * call.slots()).div_ceil(experts),
        }
    }

    /// The workspace that [`Work::by_expert`] needs for a step of this many rows.
    pub(super) fn list_bytes(experts: usize, rows: usize) -> usize {
        experts * (1 + rows) * size_of::<u32>()
    }
}
