//! Chooses how a GEMM is divided into blocks, from an estimate of each choice's time.

use celer_core::KernelChoice;

use super::block::{BlockShape, FEW_TILE_TOKENS, MAX_TILE_TOKENS, MIN_TILE_TOKENS};
use super::estimate::estimated_nanos;
use super::problem::Problem;
use crate::hardware::WARPGROUP_WARPS;

/// On Hopper, a tile can be this wide if the producers give their registers to the consumers.
const WIDE_TILE_TOKENS: usize = 256;

/// A part of K is worth its reduction only if it has this many K tiles.
const MIN_PART_K_TILES: usize = 4;

/// The size of the blocks, and their grid.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) block: BlockShape,
    /// The most tiles of tokens that there can be. For a stack, the router decides how many there are.
    pub(super) token_tiles: usize,
    pub(super) feature_tiles: usize,
    /// The last so many of those have two blocks for each tile of tokens, which take half of it each.
    pub(super) halved_feature_tiles: usize,
    /// The blocks of a cluster that split K. Only Hopper has clusters.
    pub(super) k_splits: usize,
    /// The SMs that it can count on.
    pub(super) processors: usize,
}

impl Tiling {
    /// Of all that a tiling settles, only the division of K changes the order of a sum. So where the step's size may
    /// not decide that order, the division is the one that suits a usual step.
    pub(super) fn choose(problem: &Problem, rows: usize, choice: KernelChoice) -> Self {
        const USUAL_DECODE_ROWS: usize = 32;
        let processors = problem.hardware.processors;
        let usual_rows = match choice {
            KernelChoice::BySize => return Self::fastest_on(problem, rows, processors),
            KernelChoice::Prefill => KernelChoice::PREFILL_ROWS,
            KernelChoice::Decode => USUAL_DECODE_ROWS,
        };
        let k_parts = Self::fastest_on(problem, usual_rows, processors).k_parts();
        Self::fastest(problem, rows, processors, &[k_parts])
    }

    /// The best of all, for this many SMs.
    pub(super) fn fastest_on(problem: &Problem, rows: usize, processors: usize) -> Self {
        Self::fastest(problem, rows, processors, &possible_k_parts(problem))
    }

    fn fastest(problem: &Problem, rows: usize, processors: usize, possible_k_parts: &[usize]) -> Self {
        let typical_items = typical_items(problem, rows);
        let mut candidates = Vec::new();
        for &k_parts in possible_k_parts {
            let blocks = match problem.hopper {
                true => hopper_blocks(typical_items, k_parts),
                false => ampere_blocks(problem, typical_items, k_parts),
            };
            let fitting = blocks.into_iter().filter(|block| block.fits(problem));
            candidates.extend(fitting.map(|block| Self::new(problem, rows, processors, block, k_parts)));
        }
        let fastest = candidates.into_iter().min_by_key(|tiling| estimated_nanos(problem, tiling));
        fastest.unwrap_or_else(|| {
            let k_parts = possible_k_parts[0];
            Self::new(problem, rows, processors, smallest_block(problem, k_parts), k_parts)
        })
    }

    fn new(problem: &Problem, rows: usize, processors: usize, block: BlockShape, k_parts: usize) -> Self {
        let items = problem.items(rows);
        let token_tiles = if problem.is_stack() {
            // Each matrix may end with a tile that is not full.
            (items / block.tokens + problem.matrix().count).min(items)
        } else {
            items.div_ceil(block.tokens)
        };
        let feature_tiles = problem.matrix().rows.div_ceil(block.features());
        let k_splits = k_parts / block.k_slices;

        // Halving the last wave pays only if the halves still fit in one wave.
        let in_last_wave = (token_tiles * feature_tiles % processors).div_ceil(token_tiles);
        let halves = block.has_half_tiles(problem)
            && !problem.is_stack()
            && k_splits == 1
            && token_tiles * feature_tiles > processors
            && 2 * token_tiles * in_last_wave <= processors;
        let halved_feature_tiles = if halves { in_last_wave } else { 0 };
        Self { block, token_tiles, feature_tiles, halved_feature_tiles, k_splits, processors }
    }

    pub(super) fn grid(&self) -> [usize; 3] {
        [self.token_tiles, self.feature_tiles + self.halved_feature_tiles, self.k_splits]
    }

    /// The SMs that it would take to run all its blocks at once.
    pub(super) fn busy_processors(&self) -> usize {
        self.grid().iter().product::<usize>().div_ceil(self.block.per_sm)
    }

    /// The parts of K that are summed apart, whether by different blocks or within one.
    pub(super) fn k_parts(&self) -> usize {
        self.k_splits * self.block.k_slices
    }
}

/// The blocks that are worth trying on Hopper, when a matrix usually meets this many items.
fn hopper_blocks(typical_items: usize, k_parts: usize) -> Vec<BlockShape> {
    let block = |warpgroups: usize, tokens, per_sm| BlockShape {
        consumer_warps: warpgroups * WARPGROUP_WARPS,
        warp_tiles: 1,
        k_slices: 1,
        tokens,
        per_sm,
    };
    // Between two powers of two, a full-sized tile would spend much of its arithmetic on padding.
    let fitted = |tokens: usize| {
        let narrower = tokens / 4 * 3;
        let is_enough = typical_items.div_ceil(narrower) == typical_items.div_ceil(tokens);
        if tokens >= MAX_TILE_TOKENS && is_enough { narrower } else { tokens }
    };
    let tokens = fitted(tile_tokens(typical_items));
    let mut blocks = Vec::new();
    if tokens <= MAX_TILE_TOKENS / 2 {
        blocks.push(block(2, tokens, 2));
    }
    blocks.extend([block(2, tokens, 1), block(3, tokens, 1)]);
    // This may take a tall matrix in a single wave.
    if tokens <= FEW_TILE_TOKENS && k_parts == 1 {
        blocks.push(block(5, tokens, 1));
    }
    if typical_items > MAX_TILE_TOKENS {
        blocks.push(block(2, fitted(WIDE_TILE_TOKENS), 1));
    }
    blocks
}

/// The same for every other GPU. An SM has registers for 8 warps of the widest tiles, and for 12 of any other.
fn ampere_blocks(problem: &Problem, typical_items: usize, k_slices: usize) -> Vec<BlockShape> {
    let block = |consumer_warps, tokens, per_sm| BlockShape {
        consumer_warps,
        warp_tiles: 2,
        k_slices,
        tokens,
        per_sm,
    };
    let widest = tile_tokens(typical_items);
    if problem.is_stack() {
        // An expert's K is short, so a second block must hide each one's start and end.
        return vec![block(4, widest.min(MAX_TILE_TOKENS / 2), 2)];
    }
    let mut blocks = Vec::new();
    for tokens in [widest, widest / 2].into_iter().filter(|&tokens| tokens >= MIN_TILE_TOKENS) {
        blocks.push(block(8, tokens, 1));
        if k_slices == 1 {
            blocks.push(block(4, tokens, 2));
        }
        if tokens < MAX_TILE_TOKENS {
            blocks.push(block(12, tokens, 1));
        }
    }
    blocks
}

/// A block that fits any GPU, whatever the format of the weights.
fn smallest_block(problem: &Problem, k_parts: usize) -> BlockShape {
    let k_slices = if problem.hopper { 1 } else { k_parts };
    BlockShape {
        consumer_warps: WARPGROUP_WARPS,
        warp_tiles: 1,
        k_slices,
        tokens: MIN_TILE_TOKENS,
        per_sm: 1,
    }
}

/// How many items one matrix is likely to meet.
fn typical_items(problem: &Problem, rows: usize) -> usize {
    if !problem.is_stack() {
        return rows;
    }
    // A router favours some experts, so this allows for half as many again as the average.
    (3 * problem.items(rows)).div_ceil(2 * problem.matrix().count).min(rows)
}

fn tile_tokens(typical_items: usize) -> usize {
    typical_items.next_power_of_two().clamp(MIN_TILE_TOKENS, MAX_TILE_TOKENS)
}

fn possible_k_parts(problem: &Problem) -> Vec<usize> {
    let mut possible = vec![1];
    if !problem.is_stack() {
        let more: &[usize] = if problem.hopper { &[2, 4, 8] } else { &[2, 4] };
        possible.extend(more.iter().filter(|&parts| parts * MIN_PART_K_TILES <= problem.k_tiles()));
    }
    possible
}
