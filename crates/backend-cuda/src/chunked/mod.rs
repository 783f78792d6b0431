//! The providers of recurrences that take long spans in chunks, on the tensor cores. See chunk.cuh.

mod delta_rule;
mod scan;

use celer_core::{DType, KernelChoice, Rows};
use celer_gpu_kernels::{
    Builder, DeviceStep, KernelSource, KernelStruct, Launch, QUERY_RUN, RowsArg, Tensor, WARP_SIZE,
    kernel_struct,
};

use crate::hardware::ROW_PADDING_BYTES;

const CHUNK_TOKENS: usize = 64;
/// The side of the squares that the kernels multiply. A computing warp takes this many of a head's channels.
const TILE: usize = 16;
const COPYING_WARPS: usize = CHUNK_TOKENS / TILE;
/// An SM has this many tensor cores. With more computing warps in a block, fewer SMs would do the same work.
const MAX_COMPUTING_WARPS: usize = 4;
/// With wider rows, a state would not fit a warp's registers.
const MAX_STATE_WIDTH: usize = 128;
/// The size of the kernels' `TokenFactors`.
const FACTORS_BYTES: usize = 4 * size_of::<f32>();

kernel_struct! {
    /// What the first kernel leaves for the second, for each row and head.
    struct ChunkTerms {
        matrices: RowsArg as "Rows<bf16>",
        factors: RowsArg as "Rows<TokenFactors>",
    }
}

/// Whether the kernels can take heads that have this many channels, each with a row of the state that is this wide.
fn fits_tiles(channels: usize, state_width: usize) -> bool {
    channels.is_multiple_of(TILE) && state_width.is_multiple_of(TILE) && state_width <= MAX_STATE_WIDTH
}

fn can_copy_to_tiles(inputs: &[Tensor]) -> bool {
    inputs.iter().all(|input| input.dtype == DType::Bf16 && input.is_aligned())
}

/// A chunk rounds in its own way, so the results depend on where a step cuts a prompt. Not every step may allow that.
fn should_chunk(step: &DeviceStep) -> bool {
    step.shape.runs > 0 && step.shape.kernel_choice == KernelChoice::BySize
}

/// The size of a `TokenTile`.
fn tile_bytes(width: usize) -> usize {
    CHUNK_TOKENS * (width * DType::Bf16.bytes() + ROW_PADDING_BYTES)
}

/// The sizes of one recurrence.
#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    head_channels: usize,
    state_width: usize,
    /// The inputs that have an element for each channel.
    channel_inputs: usize,
    /// The elements of the matrices that the first kernel leaves, for each row and head.
    terms: usize,
    /// The floats that the first kernel keeps for each token.
    token_floats: usize,
}

/// The two kernels of a recurrence. Each checks that it has enough shared memory.
struct ChunkKernels {
    sizes: Sizes,
    terms: KernelSource,
    terms_shared_bytes: usize,
    pipeline: KernelSource,
    pipeline_shared_bytes: usize,
    computing_warps: usize,
}

impl ChunkKernels {
    fn new(builder: &mut Builder, sizes: Sizes, terms: KernelSource, pipeline: KernelSource) -> Self {
        let row_bytes = sizes.heads * (sizes.terms * DType::Bf16.bytes() + FACTORS_BYTES);
        builder.need_workspace(builder.max_rows(Rows::Tokens) * row_bytes);

        let computing_warps = (1..=MAX_COMPUTING_WARPS)
            .rfind(|warps| sizes.head_channels.is_multiple_of(warps * TILE))
            .unwrap_or(1);
        let block_channels = computing_warps * TILE;
        let queries_and_keys = 2 * tile_bytes(sizes.state_width);
        let terms_shared_bytes = queries_and_keys + CHUNK_TOKENS * sizes.token_floats * size_of::<f32>();
        let stage_bytes = queries_and_keys
            + sizes.channel_inputs * tile_bytes(block_channels)
            + tile_bytes(sizes.terms)
            + CHUNK_TOKENS * FACTORS_BYTES;
        let stages = (builder.hardware().shared_memory / stage_bytes).clamp(1, 2);
        let pipeline_shared_bytes = stages * stage_bytes;

        let with_sizes = |kernel: KernelSource, shared_bytes: usize| {
            kernel.define("CHUNK_TOKENS", CHUNK_TOKENS).define("SHARED_BYTES", shared_bytes)
        };
        let pipeline = pipeline.define("BLOCK_CHANNELS", block_channels).define("STAGES", stages);
        Self {
            sizes,
            terms: with_sizes(terms, terms_shared_bytes),
            terms_shared_bytes,
            pipeline: with_sizes(pipeline, pipeline_shared_bytes),
            pipeline_shared_bytes,
            computing_warps,
        }
    }

    /// Where the terms lie in the workspace.
    fn terms(&self, step: &DeviceStep) -> ChunkTerms {
        let Sizes { heads, terms, .. } = self.sizes;
        let packed = |data, width: usize| RowsArg { data, stride: width as i32, width: width as i32 };
        let matrices_bytes = step.shape.rows * heads * terms * DType::Bf16.bytes();
        ChunkTerms {
            matrices: packed(step.workspace, heads * terms),
            factors: packed(step.workspace.plus(matrices_bytes), heads),
        }
    }

    /// Does the step's long spans.
    fn launches(&self, step: &DeviceStep, args: impl KernelStruct) -> [Launch; 2] {
        let Sizes { heads, head_channels, .. } = self.sizes;
        let runs = step.shape.runs;
        let terms = self.terms.launch([heads, runs, QUERY_RUN / CHUNK_TOKENS], COPYING_WARPS * WARP_SIZE);
        let blocks_per_span = heads * head_channels / (self.computing_warps * TILE);
        let threads = (COPYING_WARPS + self.computing_warps) * WARP_SIZE;
        let pipeline = self.pipeline.launch([blocks_per_span, runs, 1], threads);
        [terms.shared(self.terms_shared_bytes), pipeline.shared(self.pipeline_shared_bytes)]
            .map(|launch| launch.args(args))
    }
}
