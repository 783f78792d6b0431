//! Launches of gemm.hip, the matmul on the matrix cores.

use celer_gpu_kernels::{
    EpilogueArg, Launch, RowsArg, SlotsArg, TILE_ROWS, TiledMatrix, TiledMatrixArg, WARP_SIZE, kernel_file,
    kernel_struct,
};

use super::call::MatmulCall;
use super::work::{Work, WorkArg};
use crate::target::LOW_CU;

kernel_struct! {
    struct GemmArgs {
        w: TiledMatrixArg,
        /// The row of the whole weight at which `w` starts.
        first_feature: i32,
        /// The columns of the weight.
        cols: i32,
        x: RowsArg as "Rows<X>",
        slots: SlotsArg,
        work: WorkArg,
        epilogue: EpilogueArg,
    }
}

/// What one block takes: so many rows of the weight's tiles, by so many items.
#[derive(Clone, Copy)]
struct GemmBlock {
    tiles: usize,
    items: usize,
}

impl GemmBlock {
    const SMALL: Self = Self { tiles: 4, items: 32 };
    const MEDIUM: Self = Self { tiles: 4, items: 64 };
    const LARGE: Self = Self { tiles: 8, items: 128 };

    fn choose(call: &MatmulCall, work: &Work) -> Self {
        if work.batch_items <= Self::SMALL.items {
            Self::SMALL
        } else if work.batch_items <= Self::MEDIUM.items || call.abilities.has(LOW_CU) {
            Self::MEDIUM
        } else {
            Self::LARGE
        }
    }
}

pub(super) fn launch(call: &MatmulCall, work: &Work) -> Launch {
    launch_on_slab(call, work, &call.operands.matrix, 0)
}

/// `slab` holds the weight's rows from `first_row` on, in any format.
pub(super) fn launch_on_slab(call: &MatmulCall, work: &Work, slab: &TiledMatrix, first_row: usize) -> Launch {
    let name = if work.is_by_expert { "grouped_gemm" } else { "gemm" };
    let block = GemmBlock::choose(call, work);
    if call.settings().gemm_debug {
        log(name, call, work, slab, block);
    }
    let kernel = call
        .kernel(kernel_file!("gemm.hip"), name)
        .with_format_of(slab)
        .define("BY_EXPERT", work.is_by_expert)
        .define("BLOCK_TILES", block.tiles)
        .define("BLOCK_ITEMS", block.items);
    let grid = [slab.tile_rows().div_ceil(block.tiles), work.batch_items.div_ceil(block.items), work.batches];
    kernel.launch(grid, block.tiles * WARP_SIZE).args(GemmArgs {
        w: slab.arg(),
        first_feature: first_row as i32,
        cols: slab.cols as i32,
        x: call.operands.x.arg(),
        slots: call.operands.slots,
        work: work.arg,
        epilogue: call.operands.epilogue,
    })
}

fn log(name: &str, call: &MatmulCall, work: &Work, slab: &TiledMatrix, block: GemmBlock) {
    let matmul = &call.operands.matmul;
    tracing::info!(
        "[ROCm] {name}: M={} N={} K={} batch={}, {}, tile {}x{}, bias {}, gate {:?}",
        work.batch_items,
        slab.rows,
        slab.cols,
        work.batches,
        slab.format,
        block.items,
        block.tiles * TILE_ROWS,
        matmul.bias.is_some(),
        matmul.epilogue.gate,
    );
}
