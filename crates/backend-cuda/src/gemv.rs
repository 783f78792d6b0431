//! Sizes for gemv.cu, the product for a few rows.

use celer_gpu_kernels::{Launch, Operands, SlotsArg, TILE_COLS, TILE_ROWS, Tensor, kernel_file};

use crate::chain::WORKER_WARPS;
use crate::product::TensorProduct;

pub(crate) const MOST_ROWS: usize = celer_core::BATCH_INVARIANT_ROWS;
/// A stage should be large enough to keep the warps busy, and small enough that the ring holds several.
const STAGE_BYTES: usize = 20_000;

/// A launch that only [a chain](crate::chain) can run.
pub(crate) fn phase(product: &TensorProduct, x: Tensor, slots: SlotsArg, rows: usize) -> Launch {
    let Operands { matrix, epilogue, .. } = product.operands;
    let (warps, processors) = (WORKER_WARPS, product.hardware.processors);
    let inputs = if product.is_stack() { 1 } else { rows };

    let tiles_a_warp = (STAGE_BYTES / (warps * matrix.tile_bytes())).clamp(1, 4);
    // Sized for one row, since each new variant means compiling the whole chain again.
    let passes = |tiles: usize| product.items(1) * matrix.tile_rows().div_ceil(tiles);
    // Taller passes share more of the input's cost, as long as the SMs stay evenly loaded.
    let cost = |tiles: usize| passes(tiles).div_ceil(processors) * (4 * tiles + 1);
    let tiles = (1..=tiles_a_warp).min_by_key(|&tiles| cost(tiles)).unwrap_or(1);
    // With several rows, the inputs of a deeper stage would crowd the weights out of the ring.
    let depth =
        (tiles_a_warp / tiles).min(matrix.chunks().div_ceil(warps)).min(if inputs > 1 { 2 } else { 4 });

    let kernel = product.operands.kernel.sibling(kernel_file!("gemv.cu"), "gemv");
    let mut launch =
        kernel.define("TILES", tiles).define("DEPTH", depth).launch([processors, 1, 1], 32 * warps);
    launch.stage_bytes =
        (warps * depth * (tiles * matrix.tile_bytes() + inputs * TILE_COLS * 2) + inputs * 16) as u32;
    let rescales_and_partials = 4 * (MOST_ROWS + inputs * warps * tiles * TILE_ROWS);
    launch.shared(rescales_and_partials).arg(matrix).arg(x).arg(slots).int(rows).arg(epilogue)
}
