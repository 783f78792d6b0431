//! The launch of gemm.cu, the matmul for many rows.

use std::ops::Range;

use celer_core::DType;
use celer_gpu_kernels::{
    Address, Arg, EpilogueArg, KernelSource, KernelValue, Launch, RowsArg, SlotsArg, TILE_COLS, Tensor,
    TiledMatrix, TiledMatrixArg, kernel_file, kernel_struct,
};

use super::inputs::{TokenTile, TokenTiles};
use super::problem::{CHUNK_BYTES, Problem};
use super::tensor_map::{Element, MAX_BOX_LEN, Swizzle, TensorLayout, TensorMap};
use super::tiling::{BlockShape, Tiling};
use crate::ring::MAX_STAGES;

kernel_struct! {
    struct GemmArgs {
        w: TiledMatrixArg,
        /// A row for each item, in sorted order.
        x: RowsArg as "Rows<bf16>",
        slots: SlotsArg,
        tiles: TokenTiles,
        /// For `RESCALE`: each row's factor.
        rescales: Address as "const float*",
        /// The rows of tiles in the whole stack.
        total_tile_rows: i32,
        stage_count: i32,
        epilogue: EpilogueArg,
    }

    /// The kernel's second parameter on Hopper. Only the driver can fill it in.
    struct GemmMaps {
        weights: TensorMap,
        inputs: TensorMap,
    }
}

/// `x` must be aligned bf16, in whole tiles.
pub(super) fn launch(
    problem: &Problem,
    tiling: &Tiling,
    x: Tensor,
    tiles: TokenTiles,
    rescales: Address,
) -> Launch {
    let block = tiling.block;
    let matrix = problem.matrix();
    let args = GemmArgs {
        w: matrix.arg(),
        x: x.arg(),
        slots: problem.operands.slots,
        tiles,
        rescales,
        total_tile_rows: total_tile_rows(matrix) as i32,
        stage_count: block.stages(problem) as i32,
        epilogue: problem.operands.epilogue,
    };
    let grid = [tiling.token_tiles, tiling.feature_tiles, tiling.k_splits];
    let mut launch =
        kernel(problem, block).launch(grid, block.threads()).shared(block.shared_bytes(problem)).args(args);
    if !problem.hopper {
        return launch;
    }

    launch.clustered = tiling.k_splits > 1;
    let weights = weight_layout(matrix, block);
    let inputs = input_layout(matrix, block, x, tiles.items as usize);
    launch.arg(Arg::Deferred(Box::new(move || {
        Ok(GemmMaps { weights: weights.encode()?, inputs: inputs.encode()? }.to_bytes())
    })))
}

fn kernel(problem: &Problem, block: BlockShape) -> KernelSource {
    let kernel = problem
        .kernel(kernel_file!("gemm.cu"), "gemm")
        .declare::<TokenTile>()
        .define("MAX_STAGES", MAX_STAGES)
        .define("WARPGROUPS", block.warpgroups)
        .define("TILE_TOKENS", block.tokens)
        .define("BLOCK_THREADS", block.threads())
        .define("BLOCKS_PER_SM", block.per_sm)
        .define("REBALANCE_REGISTERS", block.rebalances_registers());
    if !problem.hopper {
        return kernel;
    }
    kernel
        .declare::<GemmMaps>()
        .define("MAP_ROWS_PER_TILE", map_rows_per_tile(problem.matrix()))
        .define("WGMMA_INSTRUCTION", wgmma_instruction(block.tokens))
        .define("WGMMA_ACCUMULATORS(sums)", wgmma_accumulators(block.tokens))
}

/// A warpgroup's 128 threads hold 64 sums for each token.
fn accumulators(tokens: usize) -> usize {
    tokens / 2
}

/// The text of the instruction, as a C string. Its operands are the accumulators, the four registers of the A
/// fragment, and the descriptor of B. The last four numbers say to accumulate, and to negate and transpose nothing.
fn wgmma_instruction(tokens: usize) -> String {
    let operands = |indices: Range<usize>| Vec::from_iter(indices.map(|index| format!("%{index}"))).join(",");
    let first_a = accumulators(tokens);
    let b = first_a + 4;
    let sums = operands(0..first_a);
    let a = operands(first_a..b);
    format!(
        "\"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.bf16.bf16 {{{sums}}}, {{{a}}}, %{b}, 1, 1, 1, 0;\""
    )
}

/// The `asm` constraints that bind the accumulators to the array `sums`.
fn wgmma_accumulators(tokens: usize) -> String {
    Vec::from_iter((0..accumulators(tokens)).map(|index| format!("\"+f\"(sums[{index}])"))).join(",")
}

fn total_tile_rows(matrix: &TiledMatrix) -> usize {
    matrix.count * matrix.tile_rows()
}

/// The TMA copies tiles as rows of its widest element. A tile that is wider than a box takes several rows.
fn map_rows_per_tile(matrix: &TiledMatrix) -> usize {
    matrix.tile_bytes().div_ceil(MAX_BOX_LEN * size_of::<u64>())
}

/// A box is one tile for each consumer warp, from one chunk.
fn weight_layout(matrix: &TiledMatrix, block: BlockShape) -> TensorLayout {
    let rows_per_tile = map_rows_per_tile(matrix);
    let row_bytes = matrix.tile_bytes() / rows_per_tile;
    let row_len = row_bytes / size_of::<u64>();
    TensorLayout {
        data: matrix.tiles,
        element: Element::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        size: [row_len, rows_per_tile * matrix.chunks(), total_tile_rows(matrix)],
        strides: [row_bytes, matrix.chunks() * matrix.tile_bytes()],
        box_size: [row_len, rows_per_tile, block.consumer_warps()],
        swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    }
}

/// A box is one chunk of each of the block's tokens.
fn input_layout(matrix: &TiledMatrix, block: BlockShape, x: Tensor, items: usize) -> TensorLayout {
    TensorLayout {
        data: x.data,
        element: Element::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        size: [TILE_COLS, matrix.chunks(), items],
        strides: [CHUNK_BYTES, x.stride * DType::Bf16.bytes()],
        box_size: [TILE_COLS, 1, block.tokens],
        swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    }
}
