//! Chooses how a GEMM is divided into blocks, from an estimate of each choice's time.

use celer_core::KernelChoice;
use celer_gpu_kernels::{TILE_ROWS, WARP_SIZE};

use super::problem::{CHUNK_BYTES, Problem};
use crate::hardware::WARPGROUP_WARPS;
use crate::ring::{MAX_STAGES, MIN_GOOD_STAGES};

const MIN_TILE_TOKENS: usize = 16;
/// The most tokens whose accumulators fit a consumer's usual share of registers.
const MAX_TILE_TOKENS: usize = 128;
/// On Hopper, a tile can be this wide if the producers give their registers to the consumers.
const WIDE_TILE_TOKENS: usize = 256;

/// A split of K is worth its reduction only if it has this many chunks.
const MIN_SPLIT_CHUNKS: usize = 4;
/// The kernel skips up to this much shared memory, so that its swizzled inputs are aligned.
const SWIZZLE_BYTES: usize = 1024;
/// The driver keeps a kibibyte of each block's shared memory, and the ring's barriers take less than another.
const STATIC_SHARED_BYTES: usize = 2048;

/// The size of one block.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockShape {
    /// Its consumer warpgroups. Each of their warps takes one row of weight tiles.
    pub(super) warpgroups: usize,
    pub(super) tokens: usize,
    /// How many such blocks must fit on an SM.
    pub(super) per_sm: usize,
}

impl BlockShape {
    /// The shapes that are worth trying when a matrix usually meets this many items.
    fn candidates(problem: &Problem, typical_items: usize) -> Vec<Self> {
        let tokens = tile_tokens(typical_items);
        let mut shapes = Vec::new();
        if tokens < MAX_TILE_TOKENS {
            shapes.push(Self { warpgroups: 2, tokens, per_sm: 2 });
        }
        shapes.push(Self { warpgroups: 2, tokens, per_sm: 1 });
        if problem.hopper {
            shapes.push(Self { warpgroups: 3, tokens, per_sm: 1 });
            if typical_items > MAX_TILE_TOKENS {
                shapes.push(Self { warpgroups: 2, tokens: WIDE_TILE_TOKENS, per_sm: 1 });
            }
        }
        shapes
    }

    pub(super) fn consumer_warps(&self) -> usize {
        self.warpgroups * WARPGROUP_WARPS
    }

    /// Whether the producers give their registers to the consumers.
    pub(super) fn rebalances_registers(&self) -> bool {
        self.tokens > MAX_TILE_TOKENS
    }

    /// Registers move by whole warpgroups, so the two producers may have to be padded to one.
    pub(super) fn threads(&self) -> usize {
        let producer_warps = if self.rebalances_registers() { WARPGROUP_WARPS } else { 2 };
        (self.consumer_warps() + producer_warps) * WARP_SIZE
    }

    /// The stages of its ring.
    pub(super) fn stages(&self, problem: &Problem) -> usize {
        (self.shared_budget(problem) / self.stage_bytes(problem)).min(MAX_STAGES)
    }

    /// Its dynamic shared memory, which holds the ring and afterwards the sums.
    pub(super) fn shared_bytes(&self, problem: &Problem) -> usize {
        let ring_bytes = self.stages(problem) * self.stage_bytes(problem);
        SWIZZLE_BYTES + ring_bytes.max(self.sums_bytes())
    }

    /// Its weight rows.
    fn features(&self) -> usize {
        self.consumer_warps() * TILE_ROWS
    }

    fn stage_bytes(&self, problem: &Problem) -> usize {
        self.tokens * CHUNK_BYTES + self.consumer_warps() * problem.matrix().tile_bytes()
    }

    fn sums_bytes(&self) -> usize {
        /// The floats that gemm.cu leaves between two tokens' sums.
        const PADDING: usize = 4;
        self.tokens * (self.features() + PADDING) * size_of::<f32>()
    }

    fn shared_budget(&self, problem: &Problem) -> usize {
        problem.hardware.shared_memory / self.per_sm - STATIC_SHARED_BYTES - SWIZZLE_BYTES
    }

    fn fits(&self, problem: &Problem) -> bool {
        self.stages(problem) >= MIN_GOOD_STAGES && self.sums_bytes() <= self.shared_budget(problem)
    }
}

/// The size of the blocks, and their grid.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) block: BlockShape,
    /// The most tiles of tokens that there can be. For a stack, the router decides how many there are.
    pub(super) token_tiles: usize,
    pub(super) feature_tiles: usize,
    /// The blocks of a cluster that split K.
    pub(super) k_splits: usize,
}

impl Tiling {
    /// Of all that a tiling settles, only the split of K changes the order of a sum. So where the step's size may
    /// not decide that order, the split is the one that suits a usual step.
    pub(super) fn choose(problem: &Problem, rows: usize, choice: KernelChoice) -> Self {
        const USUAL_DECODE_ROWS: usize = 32;
        let possible = possible_k_splits(problem);
        let usual_rows = match choice {
            KernelChoice::BySize => return Self::fastest(problem, rows, &possible),
            KernelChoice::Prefill => KernelChoice::PREFILL_ROWS,
            KernelChoice::Decode => USUAL_DECODE_ROWS,
        };
        Self::fastest(problem, rows, &[Self::fastest(problem, usual_rows, &possible).k_splits])
    }

    fn fastest(problem: &Problem, rows: usize, possible_k_splits: &[usize]) -> Self {
        let typical_items = typical_items(problem, rows);
        let mut shapes = BlockShape::candidates(problem, typical_items);
        shapes.retain(|shape| shape.fits(problem));

        let mut candidates = Vec::new();
        for &k_splits in possible_k_splits {
            for &shape in &shapes {
                candidates.push(Self::new(problem, rows, shape, k_splits));
            }
        }
        let fastest = candidates.into_iter().min_by_key(|tiling| tiling.estimated_nanos(problem));
        fastest.unwrap_or_else(|| {
            let smallest = BlockShape { warpgroups: 1, tokens: tile_tokens(typical_items), per_sm: 1 };
            Self::new(problem, rows, smallest, possible_k_splits[0])
        })
    }

    fn new(problem: &Problem, rows: usize, block: BlockShape, k_splits: usize) -> Self {
        let items = problem.items(rows);
        let token_tiles = if problem.is_stack() {
            // Each matrix may end with a tile that is not full.
            (items / block.tokens + problem.matrix().count).min(items)
        } else {
            items.div_ceil(block.tokens)
        };
        Self { block, token_tiles, feature_tiles: problem.matrix().rows.div_ceil(block.features()), k_splits }
    }

    /// The time of the busiest SM. The constants were fitted to an H100.
    fn estimated_nanos(&self, problem: &Problem) -> usize {
        const CHUNK_OVERHEAD_NANOS: usize = 80;
        const BLOCK_OVERHEAD_NANOS: usize = 2000;
        /// For each token, in each warpgroup.
        const EPILOGUE_NANOS: usize = 12;
        const SPLIT_REDUCTION_NANOS: usize = 500;
        let BlockShape { warpgroups, tokens, per_sm } = self.block;
        let matrix = problem.matrix();

        // A cluster must lie within one group of SMs, and large ones leave some SMs of each group unused.
        let processors = problem.hardware.processors;
        let usable_sms = if self.k_splits > 2 { processors * 10 / 11 } else { processors };
        let sm_blocks = (self.token_tiles * self.feature_tiles * self.k_splits).div_ceil(usable_sms);
        let resident_blocks = sm_blocks.min(per_sm);
        let waves = sm_blocks.div_ceil(resident_blocks);

        // A warpgroup's share of one chunk is bound by the tensor cores or by memory, whichever is slower.
        let compute_nanos = tokens * 8 / 7;
        let memory_nanos = matrix.tile_bytes() / 6;
        let chunk_nanos =
            resident_blocks * warpgroups * compute_nanos.max(memory_nanos) + CHUNK_OVERHEAD_NANOS;
        let main_loop_nanos = matrix.chunks().div_ceil(self.k_splits) * chunk_nanos;

        let reduction_nanos = if self.k_splits > 1 { SPLIT_REDUCTION_NANOS } else { 0 };
        let fixed_nanos = BLOCK_OVERHEAD_NANOS + warpgroups * tokens * EPILOGUE_NANOS + reduction_nanos;
        waves * (main_loop_nanos + fixed_nanos)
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

fn possible_k_splits(problem: &Problem) -> Vec<usize> {
    let mut possible = vec![1];
    if problem.hopper && !problem.is_stack() {
        let chunks = problem.matrix().chunks();
        possible.extend([2, 4, 8].into_iter().filter(|splits| splits * MIN_SPLIT_CHUNKS <= chunks));
    }
    possible
}
