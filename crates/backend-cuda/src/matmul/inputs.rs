//! The small kernels that get a matmul's inputs ready, and the workspace that they write.

use celer_core::DType;
use celer_gpu_kernels::{
    Address, Builder, DeviceStep, EpilogueArg, Launch, RowsArg, SlotsArg, Tensor, WARP_SIZE, kernel_file,
    kernel_struct,
};

use super::problem::{K_TILE_BYTES, Problem};
use super::tiling::Tiling;

kernel_struct! {
    /// Neighbouring items, in sorted order, that meet the same matrix.
    pub(super) struct TokenTile {
        matrix: i32,
        first: i32,
        count: i32,
        /// With this, a tile is read in one 16-byte load.
        padding: i32,
    }

    /// How the items of a GEMM are divided among its blocks. token_tiles.cuh has a diagram.
    pub(super) struct TokenTiles {
        list: Address as "TokenTile*",
        /// The item at each sorted position.
        pub(super) order: Address as "u32*",
        pub(super) items: i32,
    }

    struct SortItemsArgs {
        slots: SlotsArg,
        matrices: i32,
        /// The most items in a tile.
        tile_tokens: i32,
        /// The length of the list of tiles.
        max_tiles: i32,
        tiles: TokenTiles,
    }

    struct GatherInputsArgs {
        x: RowsArg as "Rows<X>",
        cols: i32,
        slots: SlotsArg,
        /// The item for each gathered row, or null to leave them in order.
        order: Address as "const u32*",
        gathered: RowsArg as "Rows<bf16>",
    }

    struct QuantizeInputsArgs {
        x: RowsArg as "Rows<X>",
        cols: i32,
        slots: SlotsArg,
        /// The item for each row of codes, or null to leave them in order.
        order: Address as "const u32*",
        codes: RowsArg as "Rows<u8>",
        /// The factor for each row of codes.
        rescales: Address as "float*",
        /// For `ADAPTED`: what each row is multiplied by before it is rounded.
        input_scales: Address as "float*",
        epilogue: EpilogueArg,
    }

    struct FindRescalesArgs {
        epilogue: EpilogueArg,
        rows: i32,
        rescales: Address as "float*",
    }
}

/// Where a matmul keeps its temporary values, as offsets in a step's workspace.
pub(super) struct Workspace {
    rescales: usize,
    input_scales: usize,
    tile_list: usize,
    order: usize,
    gathered: usize,
}

impl Workspace {
    /// Makes room for the largest step.
    pub(super) fn reserve(builder: &mut Builder, problem: &Problem) -> Self {
        const ALIGNMENT: usize = 256;
        let rows = builder.max_rows(problem.operands.x.rows);
        let items = problem.items(rows);
        let gathers = problem.is_stack() || !problem.input_is_ready();
        let gathered_rows = if gathers { items } else { 0 };
        let gathered_bytes = gathered_rows * problem.padded_cols() * DType::Bf16.bytes();
        let code_bytes = if problem.fp8_inputs { items * problem.k_tiles() * K_TILE_BYTES } else { 0 };

        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(ALIGNMENT);
            start
        };
        let workspace = Self {
            rescales: take(items * size_of::<f32>()),
            input_scales: take(items * size_of::<f32>()),
            tile_list: take(items * size_of::<TokenTile>()),
            order: take(items * size_of::<u32>()),
            gathered: take(gathered_bytes.max(code_bytes)),
        };
        builder.need_workspace(end);
        workspace
    }

    /// Where [`find_rescales`] puts each row's factor, and [`quantize`] each item's.
    pub(super) fn rescales(&self, step: &DeviceStep) -> Address {
        step.workspace.plus(self.rescales)
    }

    /// Where [`quantize`] puts what it multiplies each row by, for a matmul that has adapters.
    pub(super) fn input_scales(&self, step: &DeviceStep) -> Address {
        step.workspace.plus(self.input_scales)
    }

    /// Where [`gather`] puts each item's input.
    pub(super) fn gathered(&self, step: &DeviceStep, problem: &Problem) -> Tensor {
        Tensor::packed(step.workspace.plus(self.gathered), problem.padded_cols(), DType::Bf16)
    }

    /// Where [`quantize`] puts each item's input. No step both gathers and quantizes.
    pub(super) fn codes(&self, step: &DeviceStep, problem: &Problem) -> RowsArg {
        let width = (problem.k_tiles() * K_TILE_BYTES) as i32;
        RowsArg { data: step.workspace.plus(self.gathered), stride: width, width }
    }
}

impl TokenTiles {
    /// For a stack, [`sort_items`] must fill the lists before they are read.
    pub(super) fn new(workspace: &Workspace, step: &DeviceStep, items: usize) -> Self {
        Self {
            list: step.workspace.plus(workspace.tile_list),
            order: step.workspace.plus(workspace.order),
            items: items as i32,
        }
    }
}

/// Sorts a stack's items by matrix, and divides them into `tiles`.
pub(super) fn sort_items(problem: &Problem, tiling: &Tiling, tiles: TokenTiles) -> Launch {
    const THREADS: usize = 1024;
    let matrices = problem.matrix().count;
    // Each matrix has a count and a next position, in arrays that are padded to whole 16-byte loads.
    let array_bytes = (matrices * size_of::<u32>()).next_multiple_of(16);
    let kernel = problem.kernel(kernel_file!("sort_items.cu"), "sort_items").declare::<TokenTile>();
    kernel.launch([1, 1, 1], THREADS).shared(2 * array_bytes).args(SortItemsArgs {
        slots: problem.operands.slots,
        matrices: matrices as i32,
        tile_tokens: tiling.block.tokens as i32,
        max_tiles: tiling.token_tiles as i32,
        tiles,
    })
}

/// Copies each item's input to a row of `gathered`, in `order` unless that is null.
pub(super) fn gather(problem: &Problem, rows: usize, order: Address, gathered: Tensor) -> Launch {
    const THREADS: usize = 128;
    let kernel = problem.kernel(kernel_file!("gather_inputs.cu"), "gather_inputs");
    kernel.launch([problem.items(rows), 1, 1], THREADS).inlinable().args(GatherInputsArgs {
        x: problem.operands.x.arg(),
        cols: problem.matrix().cols as i32,
        slots: problem.operands.slots,
        order,
        gathered: gathered.arg(),
    })
}

/// Rounds each item's input to FP8, as a row of `codes`, in `order` unless that is null.
pub(super) fn quantize(
    problem: &Problem,
    rows: usize,
    order: Address,
    codes: RowsArg,
    rescales: Address,
    input_scales: Address,
) -> Launch {
    const THREADS: usize = 256;
    /// The columns that a thread takes at a time.
    const RUN_COLS: usize = 16;
    let runs = codes.width as usize / RUN_COLS;
    let threads = runs.next_multiple_of(WARP_SIZE).min(THREADS);
    let kernel = problem
        .kernel(kernel_file!("quantize_inputs.cu"), "quantize_inputs")
        .define("THREADS", threads)
        .define("WHOLE_RUNS", problem.input_is_ready())
        .define("THREAD_RUNS", runs.div_ceil(threads));
    kernel.launch([problem.items(rows), 1, 1], threads).args(QuantizeInputsArgs {
        x: problem.operands.x.arg(),
        cols: problem.matrix().cols as i32,
        slots: problem.operands.slots,
        order,
        codes,
        rescales,
        input_scales,
        epilogue: problem.operands.epilogue,
    })
}

/// Computes each row's factor for the second half of a split norm.
pub(super) fn find_rescales(problem: &Problem, rows: usize, rescales: Address) -> Launch {
    const BLOCK_ROWS: usize = 4;
    let kernel = problem.kernel(kernel_file!("find_rescales.cu"), "find_rescales");
    let args = FindRescalesArgs { epilogue: problem.operands.epilogue, rows: rows as i32, rescales };
    kernel.launch([rows.div_ceil(BLOCK_ROWS), 1, 1], BLOCK_ROWS * WARP_SIZE).args(args)
}
