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
pub(super) fn warp_tiles(problem: &Problem) -> usize {
    (stage_tiles(problem) / CONSUMER_WARPS).clamp(1, MAX_WARP_TILES)
}

/// How many copies of this many bytes an SM must have under way to keep its share of the memory busy.
pub(super) fn stages_in_flight(stage_weight_bytes: usize) -> u16 {
    const BYTES_IN_FLIGHT: usize = 27_000;
    BYTES_IN_FLIGHT.div_ceil(stage_weight_bytes) as u16
}
