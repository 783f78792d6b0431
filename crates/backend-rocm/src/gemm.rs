//! Launches of the matrix-core product.

use celer_core::{DType, Format};
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{Address, Launch, Operands, TILE_ROWS, TiledMatrix, kernel_file};

use crate::product::{Tuned, Work};
use crate::target::LOW_CU;

/// Weights are expanded about this many bytes at a time.
const SLAB_BYTES: usize = 32 << 20;
const EXPANDED: Format = Format::Dense(DType::Bf16);

pub(crate) fn launch(product: &Tuned, work: &Work) -> Launch {
    let name = if work.listed { "grouped_gemm" } else { "gemm" };
    multiply(name, product, work, product.operands.matrix, 0)
}

/// The rows of a matrix that are expanded at once, and the bytes that they take.
pub(crate) fn slab(matrix: &TiledMatrix) -> (usize, usize) {
    let tile_row_bytes = matrix.chunks() * TiledMatrix { format: EXPANDED, ..*matrix }.tile_bytes();
    let tile_rows = (SLAB_BYTES / tile_row_bytes).clamp(1, matrix.tile_rows());
    (tile_rows * TILE_ROWS, tile_rows * tile_row_bytes)
}

/// Expands each slab of the matrix into the workspace, and multiplies it from there.
pub(crate) fn launch_expanded(product: &Tuned, work: &Work, workspace: Address, out: &mut Vec<Launch>) {
    let matrix = product.operands.matrix;
    let (rows, _) = slab(&matrix);
    let dequantize = matrix.kernel(kernel_file!("dequantize.hip"), "dequantize");
    for first in (0..matrix.rows).step_by(rows) {
        let slab =
            TiledMatrix { tiles: workspace, format: EXPANDED, rows: rows.min(matrix.rows - first), ..matrix };
        let tiles = slab.tile_rows() * slab.chunks();
        let launch = dequantize.launch([tiles.div_ceil(8), 1, 1], 256);
        out.push(launch.arg(matrix).int(first / TILE_ROWS).int(tiles).arg(workspace));
        out.push(multiply("gemm", product, work, slab, first));
    }
}

/// `matrix` holds the weight's rows from `skipped` on.
fn multiply(name: &'static str, product: &Tuned, work: &Work, matrix: TiledMatrix, skipped: usize) -> Launch {
    let Operands { x, slots, epilogue, matmul, .. } = product.operands;
    let (tiles, tokens) = match work.length {
        ..=32 => (4, 32),
        _ if work.length <= 64 || product.abilities.has(LOW_CU) => (4, 64),
        _ => (8, 128),
    };
    if product.abilities.settings.backend::<RocmSettings>().gemm_debug {
        let (m, n, k, runs, format) = (work.length, matrix.rows, matrix.cols, work.runs, matrix.format);
        let (tile, bias, gate) = (tiles * TILE_ROWS, matmul.bias.is_some(), matmul.epilogue.gate);
        tracing::info!(
            "[ROCm] {name}: M={m} N={n} K={k} batch={runs}, {format}, tile {tokens}x{tile}, bias {bias}, gate {gate:?}"
        );
    }
    let kernel = (product.kernel_for(&matrix, kernel_file!("gemm.hip"), name, work.listed))
        .define("TILES", tiles)
        .define("TOKENS", tokens);
    let grid = [matrix.tile_rows().div_ceil(tiles), work.length.div_ceil(tokens), work.runs];
    let launch = kernel.launch(grid, 32 * tiles).arg(matrix).int(skipped).arg(x).int(matrix.cols);
    launch.arg(slots).arg(work.arg).arg(epilogue)
}
