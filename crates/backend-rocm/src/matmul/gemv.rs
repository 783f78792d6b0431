//! Launches of gemv.hip, the wide-load kernel.

use celer_core::BATCH_INVARIANT_ROWS;
use celer_gpu_kernels::{
    EpilogueArg, KernelSource, Launch, RowsArg, SlotsArg, TILE_ROWS, TiledMatrixArg, kernel_file,
    kernel_struct,
};

use super::call::MatmulCall;
use super::work::{Work, WorkArg};
use crate::target::{self, LOW_CU, MIN_COLUMN_THREADS};

const MAX_THREADS: usize = 1024;
/// Blocks up to this size share one variant of the kernel, and one limit on its registers.
const MIN_LAUNCH_BOUND: usize = 256;
/// From this input width on, a whole wave shares an output column.
const LONG_ROW: usize = 16384;
/// The output columns of a block, unless a variable says otherwise.
const USUAL_COLUMNS: usize = 16;
const LOW_CU_COLUMNS: usize = 8;

kernel_struct! {
    struct GemvArgs {
        w: TiledMatrixArg,
        x: RowsArg as "Rows<X>",
        /// The columns of the weight.
        cols: i32,
        slots: SlotsArg,
        work: WorkArg,
        epilogue: EpilogueArg,
    }
}

/// A block of gemv.cuh. Each of its row pairs gives two output columns.
#[derive(Clone, Copy)]
pub(super) struct GemvBlock {
    row_pairs: usize,
    /// The threads that share a row pair. They decide the order of each sum, so they never depend on the step.
    pair_threads: usize,
}

impl GemvBlock {
    /// A variable may override `pair_threads`, and the row pairs are cut to what a block can hold.
    pub(super) fn new(call: &MatmulCall, row_pairs: usize, pair_threads: usize) -> Self {
        let pair_threads = requested_pair_threads(call).unwrap_or(pair_threads);
        Self { row_pairs: row_pairs.min(MAX_THREADS / pair_threads), pair_threads }
    }

    fn usual(call: &MatmulCall) -> Self {
        let is_long = call.operands.matrix.cols >= LONG_ROW;
        let pair_threads = if is_long { target::wave_size(&call.abilities) } else { MIN_COLUMN_THREADS };
        Self::new(call, block_columns(call).div_ceil(2), pair_threads)
    }

    pub(super) fn threads(self) -> usize {
        self.row_pairs * self.pair_threads
    }

    /// The blocks along the grid's x that cover the matrix.
    pub(super) fn count(self, call: &MatmulCall) -> usize {
        let row_pairs = call.operands.matrix.tile_rows() * TILE_ROWS / 2;
        row_pairs.div_ceil(self.row_pairs)
    }

    /// Gives a kernel the macros that gemv.cuh needs.
    pub(super) fn define(self, kernel: KernelSource, max_items: usize) -> KernelSource {
        // A smaller bound leaves each thread more registers.
        let bound = self.threads().next_power_of_two().max(MIN_LAUNCH_BOUND);
        kernel
            .define("PAIR_THREADS", self.pair_threads)
            .define("MAX_ITEMS", max_items)
            .define("MAX_THREADS", bound)
    }
}

/// The threads for a row pair that a variable asks for, if this GPU can have that many.
fn requested_pair_threads(call: &MatmulCall) -> Option<usize> {
    let settings = call.settings();
    let wave_size = target::wave_size(&call.abilities);
    let is_possible = |threads: &usize| target::can_share_column(*threads, wave_size);
    if call.has_experts()
        && let Some(threads) = settings.gather_lanes.filter(is_possible)
    {
        return Some(threads);
    }
    settings.qmv_lanes.filter(is_possible)
}

/// The output columns that a block takes.
fn block_columns(call: &MatmulCall) -> usize {
    let settings = call.settings();
    if let Some(columns) = settings.qmv_columns {
        return columns;
    }
    if let Some(mut tile) = settings.qmv_tile {
        while !call.operands.matrix.rows.is_multiple_of(tile) {
            tile /= 2;
        }
        return tile;
    }
    if call.abilities.has(LOW_CU) { LOW_CU_COLUMNS } else { USUAL_COLUMNS }
}

pub(super) fn launch(call: &MatmulCall, work: &Work) -> Launch {
    let name = if work.is_by_expert {
        "expert_batched_gemv"
    } else if call.has_experts() {
        "gather_gemv"
    } else {
        "gemv"
    };
    launch_as(name, GemvBlock::usual(call), call, work)
}

/// `name` is what a profile calls the kernel.
pub(super) fn launch_as(name: &'static str, block: GemvBlock, call: &MatmulCall, work: &Work) -> Launch {
    // Within one slot, each row may have a different expert.
    let shares_weights = work.is_by_expert || (!call.has_experts() && work.batch_items > 1);
    let max_items = if shares_weights { BATCH_INVARIANT_ROWS } else { 1 };
    let kernel = call.kernel(kernel_file!("gemv.hip"), name).define("BY_EXPERT", work.is_by_expert);
    let grid = [block.count(call), work.batch_items.div_ceil(max_items), work.batches];

    let operands = &call.operands;
    block.define(kernel, max_items).launch(grid, block.threads()).args(GemvArgs {
        w: operands.matrix.arg(),
        x: operands.x.arg(),
        cols: operands.matrix.cols as i32,
        slots: operands.slots,
        work: work.arg,
        epilogue: operands.epilogue,
    })
}
