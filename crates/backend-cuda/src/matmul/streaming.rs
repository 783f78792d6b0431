//! What the two matmul phases of the megakernel share: the size of the ring's stages, and the pace of the copies.

use super::problem::Problem;
use crate::megakernel::CONSUMER_WARPS;

/// The most tiles that a warp takes from one stage.
const MAX_WARP_TILES: usize = 4;

/// The tiles that a stage may have. Its weights should be enough to keep the warps busy, and few enough that the ring
/// holds several stages.
pub(super) fn stage_tiles(problem: &Problem) -> usize {
    const AMPLE_SHARED_BYTES: usize = 160 << 10;
    let stage_bytes = if problem.hardware.shared_memory >= AMPLE_SHARED_BYTES { 20_000 } else { 10_000 };
    stage_bytes / problem.matrix().tile_bytes()
}

/// The tiles that each warp may take from one stage.
pub(super) fn most_warp_tiles(problem: &Problem) -> usize {
    (stage_tiles(problem) / CONSUMER_WARPS).clamp(shortest_run(problem), MAX_WARP_TILES)
}

/// The same for a warp that takes both of two twins.
pub(super) fn warp_tiles(problem: &Problem) -> usize {
    most_warp_tiles(problem) / shortest_run(problem) * shortest_run(problem)
}

/// The most rows of tiles that such a warp's share of a stage may be spread over.
pub(super) fn warp_tile_rows(problem: &Problem) -> usize {
    warp_tiles(problem) / shortest_run(problem)
}

/// Weights are copied in multiples of this many neighbouring chunks, so that twins stay together.
pub(super) fn shortest_run(problem: &Problem) -> usize {
    if problem.matrix().has_twins() { 2 } else { 1 }
}

/// How many copies of this many bytes an SM must have under way to keep its share of the memory busy.
pub(super) fn stages_in_flight(problem: &Problem, stage_weight_bytes: usize) -> u16 {
    // Two levels of scales keep the warps at each stage for longer.
    let bytes_in_flight: usize = if problem.matrix().has_twins() { 30_000 } else { 27_000 };
    bytes_in_flight.div_ceil(stage_weight_bytes) as u16
}
