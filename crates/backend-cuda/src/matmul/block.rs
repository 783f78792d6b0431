//! The size of one block of a GEMM, and the shared memory that it takes. gemm_tile.cuh has a diagram.

use celer_gpu_kernels::{TILE_ROWS, WARP_SIZE};

use super::problem::{K_TILE_BYTES, Problem};
use crate::hardware::WARPGROUP_WARPS;
use crate::ring::{MAX_STAGES, MIN_GOOD_STAGES};

pub(super) const MIN_TILE_TOKENS: usize = 16;
/// With up to this many tokens, a GEMM is bound by memory, and a block has registers for five warpgroups.
pub(super) const FEW_TILE_TOKENS: usize = 32;
/// The most tokens whose accumulators fit a consumer's usual share of registers.
pub(super) const MAX_TILE_TOKENS: usize = 128;

/// On Hopper the kernel skips up to this much shared memory, so that its swizzled inputs are aligned.
const SWIZZLE_BYTES: usize = 1024;
/// The driver keeps a kibibyte of each block's shared memory, and the ring's barriers take less than another.
const STATIC_SHARED_BYTES: usize = 2048;

/// Without producer warps, a stage is copied while another is multiplied. That is enough where a stage takes long.
const MIN_AMPERE_STAGES: usize = 2;
const MAX_AMPERE_STAGES: usize = 6;
/// A GEMM of few tokens is over so soon that it pays to leave room for the next one to start its copies.
const MAX_SHORT_GEMM_STAGES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct BlockShape {
    pub(super) consumer_warps: usize,
    /// The rows of weight tiles that each of those warps takes. On Hopper it is one.
    pub(super) warp_tiles: usize,
    /// The groups of warps that divide K among them. On Hopper it is one.
    pub(super) k_slices: usize,
    pub(super) tokens: usize,
    /// How many such blocks must fit on an SM.
    pub(super) per_sm: usize,
}

impl BlockShape {
    /// Its weight rows.
    pub(super) fn features(&self) -> usize {
        self.consumer_warps / self.k_slices * self.warp_tiles * TILE_ROWS
    }

    /// Whether it can take half of its tokens in little more than half the time. FP8 multiplies a wide tile by halves.
    pub(super) fn has_half_tiles(&self, problem: &Problem) -> bool {
        problem.fp8_inputs && self.tokens > MAX_TILE_TOKENS
    }

    /// Whether Hopper's producers give their registers to the consumers. FP8 needs a second set of accumulators.
    pub(super) fn rebalances_registers(&self, problem: &Problem) -> bool {
        let is_crowded = self.consumer_warps > 2 * WARPGROUP_WARPS && self.tokens > MAX_TILE_TOKENS / 2;
        self.tokens > MAX_TILE_TOKENS || (problem.fp8_inputs && is_crowded)
    }

    pub(super) fn threads(&self, problem: &Problem) -> usize {
        let producer_warps = if !problem.hopper {
            0
        } else if self.rebalances_registers(problem) {
            // Registers move by whole warpgroups, so the two producers are padded to one.
            WARPGROUP_WARPS
        } else {
            2
        };
        (self.consumer_warps + producer_warps) * WARP_SIZE
    }

    pub(super) fn stages(&self, problem: &Problem) -> usize {
        let most = match problem.hopper {
            true if self.tokens <= FEW_TILE_TOKENS && !problem.is_stack() => MAX_SHORT_GEMM_STAGES,
            true => MAX_STAGES,
            false => MAX_AMPERE_STAGES,
        };
        (self.shared_budget(problem) / self.stage_bytes(problem)).min(most)
    }

    /// The tokens whose sums the epilogue takes at once. Most GPUs have too little shared memory for all of a large
    /// block's sums, and take them in two passes.
    pub(super) fn pass_tokens(&self, problem: &Problem) -> usize {
        let fits = self.epilogue_bytes(self.tokens) <= self.shared_budget(problem);
        if problem.hopper || fits { self.tokens } else { self.tokens / 2 }
    }

    /// How many sweeps over the sums the epilogue does together. Each takes about a dozen registers.
    pub(super) fn epilogue_sweeps(&self) -> usize {
        match self.tokens * self.warp_tiles {
            ..64 => 2,
            _ if self.per_sm > 1 => 4,
            64..128 => 4,
            _ => 8,
        }
    }

    /// Its dynamic shared memory, which holds the stages and afterwards the sums.
    pub(super) fn shared_bytes(&self, problem: &Problem) -> usize {
        let stages_bytes = self.stages(problem) * self.stage_bytes(problem);
        alignment_bytes(problem) + stages_bytes.max(self.epilogue_bytes(self.pass_tokens(problem)))
    }

    pub(super) fn fits(&self, problem: &Problem) -> bool {
        let min_stages = if problem.hopper { MIN_GOOD_STAGES } else { MIN_AMPERE_STAGES };
        self.stages(problem) >= min_stages
            && self.epilogue_bytes(self.pass_tokens(problem)) <= self.shared_budget(problem)
    }

    pub(super) fn stage_bytes(&self, problem: &Problem) -> usize {
        self.k_slices * self.tokens * K_TILE_BYTES + self.stage_weight_bytes(problem)
    }

    pub(super) fn stage_weight_bytes(&self, problem: &Problem) -> usize {
        /// The TMA copies only to multiples of this.
        const BOX_ALIGNMENT: usize = 128;
        let tiles = self.consumer_warps * self.warp_tiles * problem.k_tile_chunks();
        (tiles * problem.matrix().window_bytes()).next_multiple_of(BOX_ALIGNMENT)
    }

    fn epilogue_bytes(&self, pass_tokens: usize) -> usize {
        /// The floats that gemm_epilogue.cuh leaves between two tokens' sums.
        const PADDING: usize = 4;
        /// The size of its `TokenInfo`.
        const INFO_BYTES: usize = 8;
        self.k_slices * pass_tokens * (self.features() + PADDING) * size_of::<f32>()
            + self.tokens * INFO_BYTES
    }

    fn shared_budget(&self, problem: &Problem) -> usize {
        problem.hardware.shared_memory / self.per_sm - STATIC_SHARED_BYTES - alignment_bytes(problem)
    }
}

fn alignment_bytes(problem: &Problem) -> usize {
    if problem.hopper { SWIZZLE_BYTES } else { 0 }
}
