//! Chooses how skinny_gemm.cu divides a matmul into jobs, from an estimate of each choice's time.

use celer_core::BATCH_INVARIANT_ROWS;

use super::problem::{CHUNK_BYTES, Problem};
use super::{gemv, streaming};
use crate::megakernel::{CONSUMER_THREADS, CONSUMER_WARPS};

/// The columns of one B fragment.
pub(super) const FRAGMENT_ITEMS: usize = 8;
/// With more rows than this, `mma` can't keep up with the memory, and a GEMM is faster.
const MAX_GROUP_ITEMS: usize = 16;
/// Experts share the rows out, so a stack of them takes more.
pub(super) const MAX_EXPERT_ROWS: usize = 256;
/// Every block sorts a stack's items for itself, and keeps the result in shared memory.
const MAX_EXPERT_ITEMS: usize = 2048;

/// The rows of tiles that a warp takes, unless gemv.cu settles the shape of a stage.
const MAX_WARP_TILES: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct SkinnyShape {
    /// The B fragments that hold the items of a group.
    pub(super) item_fragments: usize,
    /// The height of a job, in tiles.
    pub(super) band_tiles: usize,
    /// How many of those rows of tiles each warp takes.
    pub(super) warp_tiles: usize,
    pub(super) stage_chunks: usize,
    /// The jobs that share the K of a band.
    pub(super) k_slices: usize,
    /// The slices that each of those sums apart, one after another.
    pub(super) local_slices: usize,
    /// The parts of each run that are summed apart.
    pub(super) strands: usize,
}

impl SkinnyShape {
    /// The best shape, unless there are too many rows for this kernel.
    pub(super) fn choose(problem: &Problem, rows: usize) -> Option<Self> {
        let item_fragments = item_fragments(problem, rows)?;
        if problem.operands.matmul.stack.chosen_among().is_some() {
            return Some(Self::for_experts(problem, rows, item_fragments));
        }
        let candidates = if problem.is_stack() {
            Self::in_any_order(problem, item_fragments, &[1])
        } else if rows <= BATCH_INVARIANT_ROWS {
            Self::in_gemv_order(problem)
        } else {
            Self::in_any_order(problem, item_fragments, &[1, 2, 4, 8])
        };
        candidates.into_iter().min_by_key(|shape| shape.estimated_nanos(problem, rows))
    }

    fn in_any_order(problem: &Problem, item_fragments: usize, possible_k_slices: &[usize]) -> Vec<Self> {
        let stage_tiles = streaming::warp_tiles(problem);
        let mut shapes = Vec::new();
        for &k_slices in possible_k_slices.iter().filter(|&&slices| slices <= problem.hardware.processors) {
            shapes.extend(bands(warp_tile_rows(problem)).map(|(band_tiles, warp_tiles)| {
                let stage_chunks = stage_tiles / warp_tiles;
                Self {
                    item_fragments,
                    band_tiles,
                    warp_tiles,
                    stage_chunks,
                    k_slices,
                    local_slices: 1,
                    strands: 1,
                }
            }));
        }
        shapes
    }

    /// The shapes that give a row the very sums that it has alone. They have a slice for each warp of gemv.cu.
    fn in_gemv_order(problem: &Problem) -> Vec<Self> {
        /// A matrix that gives this many warps of each SM rows of their own has no need of more jobs.
        const BUSY_WARPS: usize = 6;
        let processors = problem.hardware.processors;
        let is_tall = problem.matrix().tile_rows() >= BUSY_WARPS * processors;
        let strand_chunks = gemv::warp_chunks(problem);
        // Where two warps of gemv.cu have a twin each, a slice must have both their strands.
        let fewest_strands = streaming::shortest_run(problem).div_ceil(strand_chunks);
        let k_slices =
            if is_tall || processors < CONSUMER_WARPS { 1 } else { CONSUMER_WARPS / fewest_strands };
        let shape = |strands: usize, (band_tiles, warp_tiles)| Self {
            item_fragments: 1,
            band_tiles,
            warp_tiles,
            stage_chunks: strands * strand_chunks,
            k_slices,
            local_slices: CONSUMER_WARPS / k_slices / strands,
            strands,
        };
        let warp_tiles = streaming::warp_tiles(problem) / strand_chunks / fewest_strands;
        let mut shapes = Vec::from_iter(bands(warp_tiles).map(|band| shape(fewest_strands, band)));
        if k_slices == 1 && strand_chunks * fewest_strands == 1 {
            for strands in [2, 4] {
                let tallest = streaming::stage_tiles(problem) / strands;
                let fitting = bands(warp_tiles).filter(|&(band_tiles, _)| band_tiles <= tallest);
                shapes.extend(fitting.map(|band| shape(strands, band)));
            }
        }
        shapes
    }

    /// The bands are as tall as they may be. The kernel lowers them to suit the number of experts that it finds.
    fn for_experts(problem: &Problem, rows: usize, item_fragments: usize) -> Self {
        let stage_tiles = streaming::warp_tiles(problem);
        let tile_rows = problem.items(rows) * problem.matrix().tile_rows();
        let is_one_wave = tile_rows <= CONSUMER_WARPS * problem.hardware.processors;
        let warp_tiles = if is_one_wave { 1 } else { warp_tile_rows(problem) };
        let (band_tiles, stage_chunks) = (CONSUMER_WARPS * warp_tiles, stage_tiles / warp_tiles);
        Self {
            item_fragments,
            band_tiles,
            warp_tiles,
            stage_chunks,
            k_slices: 1,
            local_slices: 1,
            strands: 1,
        }
    }

    pub(super) fn group_items(&self) -> usize {
        self.item_fragments * FRAGMENT_ITEMS
    }

    /// Each job has one for every lane of every fragment of its sums.
    pub(super) fn mailboxes(&self, problem: &Problem) -> usize {
        if self.k_slices == 1 {
            return 0;
        }
        self.group_jobs(problem) * CONSUMER_THREADS * self.item_fragments * self.warp_tiles
    }

    fn group_jobs(&self, problem: &Problem) -> usize {
        problem.matrix().tile_rows().div_ceil(self.band_tiles) * self.k_slices
    }

    /// The time of the busiest SM. The constants were fitted to an H100.
    fn estimated_nanos(&self, problem: &Problem, rows: usize) -> usize {
        const BYTES_PER_NANO: usize = 28;
        const WARP_TILE_NANOS: usize = 50;
        const EPILOGUE_NANOS: usize = 300;
        /// What the producer takes for a stage, and for each row of tiles in it.
        const STAGE_NANOS: usize = 150;
        const COPY_NANOS: usize = 24;
        const EXCHANGE_NANOS: usize = 700;
        let matrix = problem.matrix();
        let groups = matrix.count;
        let blocks = problem.hardware.processors / self.k_slices * self.k_slices;
        let waves = (groups * self.group_jobs(problem)).div_ceil(blocks);

        // Inputs come from the L2 cache, which is about twice as fast as the memory.
        let input_bytes = problem.items(rows) / groups * CHUNK_BYTES / 2;
        let memory_nanos = (self.band_tiles * matrix.tile_bytes() + input_bytes) / BYTES_PER_NANO;
        let producer_nanos = (STAGE_NANOS + self.band_tiles * COPY_NANOS) / self.stage_chunks;
        let chunk_nanos = memory_nanos.max(producer_nanos).max(self.warp_tiles * WARP_TILE_NANOS);
        let exchange_nanos = if self.k_slices > 1 { EXCHANGE_NANOS } else { 0 };
        waves * (matrix.chunks().div_ceil(self.k_slices) * chunk_nanos + EPILOGUE_NANOS + exchange_nanos)
    }
}

fn warp_tile_rows(problem: &Problem) -> usize {
    streaming::warp_tile_rows(problem).min(MAX_WARP_TILES)
}

/// Each height that a band may have, from the tallest, with the rows of tiles that it gives a warp.
fn bands(max_warp_tiles: usize) -> impl Iterator<Item = (usize, usize)> {
    (1..=CONSUMER_WARPS * max_warp_tiles).rev().map(|tiles| (tiles, tiles.div_ceil(CONSUMER_WARPS)))
}

/// The fragments that the items of one matrix are likely to fit, unless they are too many.
fn item_fragments(problem: &Problem, rows: usize) -> Option<usize> {
    let mut items = rows;
    if let Some(experts) = problem.operands.matmul.stack.chosen_among() {
        let is_too_large = rows > MAX_EXPERT_ROWS || problem.items(rows) > MAX_EXPERT_ITEMS;
        if is_too_large && rows > BATCH_INVARIANT_ROWS {
            return None;
        }
        // A router favours some experts, so this allows for twice the average.
        items = (2 * problem.items(rows)).div_ceil(experts).min(rows);
    }
    if items > MAX_GROUP_ITEMS {
        return None;
    }
    Some(items.div_ceil(FRAGMENT_ITEMS))
}
