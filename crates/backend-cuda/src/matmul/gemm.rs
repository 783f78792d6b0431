//! The launch of gemm_hopper.cu or gemm_ampere.cu, the matmuls for many rows.

use celer_core::Format;
use celer_gpu_kernels::{
    Address, Arg, EpilogueArg, KernelSource, KernelValue, Launch, RowsArg, SlotsArg, TiledMatrix,
    TiledMatrixArg, kernel_file, kernel_struct,
};

use super::adapters::AdaptersArg;
use super::block::BlockShape;
use super::inputs::{TokenTile, TokenTiles};
use super::problem::{K_TILE_BYTES, Problem};
use super::tensor_map::{Element, MAX_BOX_LEN, Swizzle, TensorLayout, TensorMap};
use super::tiling::Tiling;
use super::wgmma::Wgmma;

kernel_struct! {
    struct GemmArgs {
        w: TiledMatrixArg,
        /// The bytes of a row for each item, in sorted order.
        x: RowsArg as "Rows<u8>",
        slots: SlotsArg,
        tiles: TokenTiles,
        /// For `RESCALE`: each row's factor, or with `FP8_INPUTS` each sorted item's.
        rescales: Address as "const float*",
        /// The rows of tiles in the whole stack.
        total_tile_rows: i32,
        /// With `HALF_TILES`, the feature tiles that are not shared between two blocks.
        whole_feature_tiles: i32,
        epilogue: EpilogueArg,
        adapters: AdaptersArg,
    }

    /// The kernel's second parameter on Hopper. Only the driver can fill it in.
    struct GemmMaps {
        weights: TensorMap,
        inputs: TensorMap,
        /// The same, with a box of half as many tokens.
        half_inputs: TensorMap,
    }
}

/// What Hopper runs at the same time as a GEMM.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Overlap {
    None,
    /// It has this place in a pair that have the same inputs.
    First,
    Second,
    /// The kernel that multiplies its inputs by their adapters' down factors.
    WithShrink,
}

/// `x` is the bytes of aligned inputs, in whole K tiles.
pub(super) fn launch(
    problem: &Problem,
    tiling: &Tiling,
    overlap: Overlap,
    x: RowsArg,
    tiles: TokenTiles,
    rescales: Address,
) -> Launch {
    let block = tiling.block;
    let matrix = problem.matrix();
    let args = GemmArgs {
        w: matrix.arg(),
        x,
        slots: problem.operands.slots,
        tiles,
        rescales,
        total_tile_rows: total_tile_rows(matrix) as i32,
        whole_feature_tiles: (tiling.feature_tiles - tiling.halved_feature_tiles) as i32,
        epilogue: problem.operands.epilogue,
        adapters: problem.adapters_arg(),
    };
    let kernel =
        if problem.hopper { hopper_kernel(problem, block, overlap) } else { ampere_kernel(problem, block) };
    let grid = tiling.grid();
    let mut launch =
        kernel.launch(grid, block.threads(problem)).shared(block.shared_bytes(problem)).args(args);
    if !problem.hopper {
        return launch;
    }

    launch.clustered = tiling.k_splits > 1;
    let weights = weight_layout(problem, block);
    let [inputs, half_inputs] =
        [block.tokens, block.tokens / 2].map(|tokens| input_layout(problem, tokens, x, tiles.items as usize));
    launch.arg(Arg::Deferred(Box::new(move || {
        Ok(GemmMaps {
            weights: weights.encode()?,
            inputs: inputs.encode()?,
            half_inputs: half_inputs.encode()?,
        }
        .to_bytes())
    })))
}

/// Sets the macros that both kernels need.
fn with_block(kernel: KernelSource, problem: &Problem, block: BlockShape) -> KernelSource {
    kernel
        .declare::<TokenTile>()
        .define("CONSUMER_WARPS", block.consumer_warps)
        .define("WARP_TILES", block.warp_tiles)
        .define("K_SLICES", block.k_slices)
        .define("TILE_TOKENS", block.tokens)
        .define("STAGES", block.stages(problem))
        .define("EPILOGUE_SWEEPS", block.epilogue_sweeps())
        .define("BLOCKS_PER_SM", block.per_sm)
        .define("PASS_TOKENS", block.pass_tokens(problem))
        .define("HALF_TILES", block.has_half_tiles(problem))
        .define("FP8_INPUTS", problem.fp8_inputs)
}

fn ampere_kernel(problem: &Problem, block: BlockShape) -> KernelSource {
    with_block(problem.kernel(kernel_file!("gemm_ampere.cu"), "gemm"), problem, block)
}

fn hopper_kernel(problem: &Problem, block: BlockShape, overlap: Overlap) -> KernelSource {
    let kernel = with_block(problem.kernel(kernel_file!("gemm_hopper.cu"), "gemm"), problem, block)
        .declare::<GemmMaps>()
        .define("FIRST_OF_PAIR", overlap == Overlap::First)
        .define("SECOND_OF_PAIR", overlap == Overlap::Second)
        .define("BESIDE_SHRINK", overlap == Overlap::WithShrink)
        .define("BLOCK_THREADS", block.threads(problem))
        .define("REBALANCE_REGISTERS", block.rebalances_registers(problem))
        .define("MAP_ROWS_PER_TILE", map_rows_per_tile(problem.matrix()));
    match problem.matrix().format {
        Format::Quantized(format) if problem.fp8_inputs => {
            let kernel = kernel.define("SCALE_GROUP", format.group).define("RESCALE", true);
            let turns = if block.has_half_tiles(problem) { 2 } else { 1 };
            Wgmma::fp8(block.tokens / turns).define_in(kernel)
        }
        _ => Wgmma::bf16(block.tokens).define_in(kernel),
    }
}

fn total_tile_rows(matrix: &TiledMatrix) -> usize {
    matrix.count * matrix.tile_rows()
}

/// The TMA copies tiles as rows of its widest element. A tile that is wider than a box takes several rows.
fn map_rows_per_tile(matrix: &TiledMatrix) -> usize {
    matrix.tile_bytes().div_ceil(MAX_BOX_LEN * size_of::<u64>())
}

/// A box is one K tile for each consumer warp.
fn weight_layout(problem: &Problem, block: BlockShape) -> TensorLayout {
    let matrix = problem.matrix();
    let pitch = matrix.chunks() * matrix.tile_bytes();
    let rows_per_tile = map_rows_per_tile(matrix);
    let box_bytes = matrix.window_bytes() / rows_per_tile;
    let row_bytes = if matrix.has_twins() { pitch } else { box_bytes };
    TensorLayout {
        data: matrix.tiles,
        element: Element::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        size: [row_bytes / size_of::<u64>(), pitch / row_bytes, total_tile_rows(matrix)],
        strides: [row_bytes, pitch],
        box_size: [
            box_bytes / size_of::<u64>(),
            rows_per_tile * problem.k_tile_chunks(),
            block.consumer_warps,
        ],
        swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    }
}

/// A box is one K tile of each of `tokens` tokens.
fn input_layout(problem: &Problem, tokens: usize, x: RowsArg, items: usize) -> TensorLayout {
    TensorLayout {
        data: x.data,
        element: Element::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        size: [K_TILE_BYTES, problem.k_tiles(), items],
        strides: [K_TILE_BYTES, x.stride as usize],
        box_size: [K_TILE_BYTES, 1, tokens],
        swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    }
}
