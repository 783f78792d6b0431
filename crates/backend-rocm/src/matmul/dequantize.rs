//! A matmul whose weights are expanded to bf16 in the workspace, one slab of rows at a time.

use celer_core::{DType, Format};
use celer_gpu_kernels::{
    Address, DeviceStep, Launch, TILE_ROWS, TiledMatrix, TiledMatrixArg, WARP_SIZE, kernel_file,
    kernel_struct,
};

use super::call::MatmulCall;
use super::gemm;
use super::work::Work;

/// Weights are expanded about this many bytes at a time.
const SLAB_BYTES: usize = 32 << 20;
const EXPANDED: Format = Format::Dense(DType::Bf16);
const TILES_PER_BLOCK: usize = 8;

kernel_struct! {
    struct DequantizeArgs {
        w: TiledMatrixArg,
        /// The row of tiles at which the slab starts.
        first_tile_row: i32,
        /// The tiles in the slab.
        tiles: i32,
        expanded: Address as "Bf16x8*",
    }
}

pub(super) fn workspace_bytes(matrix: &TiledMatrix) -> usize {
    slab_tile_rows(matrix) * expanded_tile_row_bytes(matrix)
}

/// Expands each slab of the matrix into the workspace, and multiplies by it from there.
pub(super) fn launch_with_gemm(call: &MatmulCall, step: &DeviceStep, out: &mut Vec<Launch>) {
    let matrix = call.operands.matrix;
    let work = Work::by_slot(call, step);
    let slab_rows = slab_tile_rows(&matrix) * TILE_ROWS;
    for first_row in (0..matrix.rows).step_by(slab_rows) {
        let rows = slab_rows.min(matrix.rows - first_row);
        let slab = TiledMatrix { tiles: step.workspace, format: EXPANDED, rows, ..matrix };
        out.push(expand(&matrix, first_row, &slab));
        out.push(gemm::launch_on_slab(call, &work, &slab, first_row));
    }
}

/// Fills `slab` with the rows of `matrix` from `first_row` on.
fn expand(matrix: &TiledMatrix, first_row: usize, slab: &TiledMatrix) -> Launch {
    let tiles = slab.tile_rows() * slab.chunks();
    let threads = TILES_PER_BLOCK * WARP_SIZE;
    let kernel = matrix.kernel(kernel_file!("dequantize.hip"), "dequantize").define("THREADS", threads);
    kernel.launch([tiles.div_ceil(TILES_PER_BLOCK), 1, 1], threads).args(DequantizeArgs {
        w: matrix.arg(),
        first_tile_row: (first_row / TILE_ROWS) as i32,
        tiles: tiles as i32,
        expanded: slab.tiles,
    })
}

/// The rows of tiles that are expanded at once.
fn slab_tile_rows(matrix: &TiledMatrix) -> usize {
    (SLAB_BYTES / expanded_tile_row_bytes(matrix)).clamp(1, matrix.tile_rows())
}

fn expanded_tile_row_bytes(matrix: &TiledMatrix) -> usize {
    let expanded = TiledMatrix { format: EXPANDED, ..*matrix };
    expanded.chunks() * expanded.tile_bytes()
}
