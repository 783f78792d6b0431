//! Launch sizes for gemv.cu, the product for a few rows.

use celer_gpu_kernels::{Launch, Operands, SlotsArg, TILE_COLS, TILE_ROWS, Tensor, kernel_file};

use crate::product::TensorProduct;
use crate::tune;

pub(crate) const MOST_ROWS: usize = 8;
/// `MAX_STAGES` of ring.cuh.
pub(crate) const MOST_STAGES: usize = 24;

pub(crate) fn launch(product: &TensorProduct, x: Tensor, slots: SlotsArg, rows: usize) -> Launch {
    let Operands { matrix, finish, .. } = product.operands;
    let warps = tune::get("WARPS", 8usize);
    let processors = product.hardware.processors;
    let (inputs, repeats) = if product.is_stack() { (1, product.items(rows)) } else { (rows, 1) };

    // A stage should be large enough to keep a warp busy, and small enough that the ring holds several.
    let tiles_a_stage = (tune::get("STAGE", 2560) / matrix.tile_bytes()).clamp(1, 4);
    let passes = |tiles: usize| repeats * matrix.tile_rows().div_ceil(tiles);
    // Taller passes share more of the input's cost, as long as the SMs stay evenly loaded.
    let cost = |tiles: usize| passes(tiles).div_ceil(processors) * (tune::get("TALL", 4) * tiles + 1);
    let tiles = (1..=tiles_a_stage).min_by_key(|&tiles| cost(tiles)).unwrap_or(1);
    let depth = (tiles_a_stage / tiles).min(tune::get("DEPTH", 2));

    let stage = warps * depth * (tiles * matrix.tile_bytes() + inputs * TILE_COLS * 2) + inputs * 16;
    let partials = inputs * warps * tiles * TILE_ROWS * 4;
    // Only Hopper overlaps this kernel with the next.
    let budget = product.shared_budget(if product.hopper { 2 } else { 1 }).min(tune::get("RING", 1 << 20));
    let stages = ((budget - partials) / stage).clamp(2, MOST_STAGES);

    let kernel = (product.operands.kernel.sibling(kernel_file!("gemv.cu"), "gemv"))
        .define("WARPS", warps)
        .define("TILES", tiles)
        .define("DEPTH", depth);
    let blocks = passes(tiles).div_ceil(passes(tiles).div_ceil(processors));
    let blocks = if tune::get("EVEN", false) { blocks } else { passes(tiles).min(processors) };
    let launch =
        kernel.launch([blocks, 1, 1], 32 * (warps + 1)).shared(budget.max(stages * stage + partials));
    launch.arg(matrix).arg(x).arg(slots).int(rows).int(stages).arg(finish).arg(tune::get("LEAD", 0i32))
}
