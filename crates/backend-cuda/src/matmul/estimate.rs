//! Estimates how long a GEMM takes with a given tiling. The constants were fitted to an H100.

use celer_core::Format;
use celer_gpu_kernels::TILE_COLS;

use super::block::{BlockShape, MAX_TILE_TOKENS};
use super::problem::Problem;
use super::tiling::Tiling;
use crate::hardware::WARPGROUP_WARPS;

/// The time of the busiest SM.
pub(super) fn estimated_nanos(problem: &Problem, tiling: &Tiling) -> usize {
    // A cluster must lie within one group of SMs, and large ones leave some SMs of each group unused.
    let processors = tiling.processors;
    let usable_sms = if tiling.k_splits > 2 { (processors * 10 / 11).max(1) } else { processors };
    let whole_feature_tiles = tiling.feature_tiles - tiling.halved_feature_tiles;
    let sm_blocks = (tiling.token_tiles * whole_feature_tiles * tiling.k_splits).div_ceil(usable_sms);
    let per_sm = tiling.block.per_sm;

    let mut nanos = sm_blocks / per_sm * wave_nanos(problem, tiling, per_sm);
    if !sm_blocks.is_multiple_of(per_sm) {
        nanos += wave_nanos(problem, tiling, sm_blocks % per_sm);
    }
    if tiling.halved_feature_tiles > 0 {
        let block = BlockShape { tokens: tiling.block.tokens / 2, ..tiling.block };
        nanos += wave_nanos(problem, &Tiling { block, ..*tiling }, 1);
    }
    nanos
}

/// The time of the blocks that are on one SM together.
fn wave_nanos(problem: &Problem, tiling: &Tiling, blocks: usize) -> usize {
    let stage_nanos = compute_nanos(problem, tiling.block, blocks).max(memory_nanos(problem, tiling, blocks));
    problem.k_tiles().div_ceil(tiling.k_parts()) * stage_nanos + fixed_nanos(tiling)
}

/// What the tensor cores take for a stage of each of `blocks` blocks.
fn compute_nanos(problem: &Problem, block: BlockShape, blocks: usize) -> usize {
    const OVERHEAD_NANOS: usize = 25;
    let warpgroups = blocks * block.consumer_warps / WARPGROUP_WARPS;
    if problem.hopper {
        return warpgroups * (block.tokens * 8 / 7 + scaling_nanos(problem, block)) + OVERHEAD_NANOS;
    }
    const DEQUANTIZE_NANOS: usize = 20;
    let warpgroup_nanos = block.warp_tiles * (block.tokens * 13 / 6 + DEQUANTIZE_NANOS);
    // A lone warpgroup has nothing to hide its latencies behind.
    if warpgroups == 1 { warpgroup_nanos * 11 / 8 } else { warpgroups * warpgroup_nanos }
}

/// What a warpgroup takes on Hopper for the scales of a tile that has several groups. The tensor cores hide the rest of
/// dequantizing. A wider tile of tokens pays this less often, which can make it worth splitting K.
fn scaling_nanos(problem: &Problem, block: BlockShape) -> usize {
    const NANOS: usize = 60;
    let has_groups = matches!(problem.matrix().format, Format::Quantized(format) if format.group < TILE_COLS);
    let is_compute_bound = block.tokens > MAX_TILE_TOKENS / 2 && !problem.is_stack() && !problem.fp8_inputs;
    if has_groups && is_compute_bound { NANOS } else { 0 }
}

/// What their copies take. The weights come from memory once for all the tiles of tokens that meet them, and every
/// byte comes to the SM from the L2 cache.
fn memory_nanos(problem: &Problem, tiling: &Tiling, blocks: usize) -> usize {
    /// One SM's share.
    const MEMORY_BYTES_PER_NANO: usize = 24;
    const CACHE_BYTES_PER_NANO: usize = 76;
    const OVERHEAD_NANOS: usize = 80;
    let readers = if problem.is_stack() { 1 } else { tiling.token_tiles };
    let memory_bytes = blocks * tiling.block.stage_weight_bytes(problem) / readers;
    let cache_bytes = blocks * tiling.block.stage_bytes(problem);
    (memory_bytes / MEMORY_BYTES_PER_NANO + OVERHEAD_NANOS).max(cache_bytes / CACHE_BYTES_PER_NANO)
}

/// What a block takes beside its main loop.
fn fixed_nanos(tiling: &Tiling) -> usize {
    const BLOCK_OVERHEAD_NANOS: usize = 2000;
    /// For each token, in each row of tiles.
    const EPILOGUE_NANOS: usize = 2;
    const SPLIT_OVERHEAD_NANOS: usize = 500;
    const SPLIT_EPILOGUE_NANOS: usize = 3;
    let BlockShape { consumer_warps, warp_tiles, tokens, .. } = tiling.block;
    let area = consumer_warps * warp_tiles * tokens;
    let epilogue_nanos = match tiling.k_splits {
        1 => area * EPILOGUE_NANOS,
        _ => area * SPLIT_EPILOGUE_NANOS + SPLIT_OVERHEAD_NANOS,
    };
    BLOCK_OVERHEAD_NANOS + epilogue_nanos
}
