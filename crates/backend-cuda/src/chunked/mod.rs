//! The providers of recurrences that take long spans in chunks, on the tensor cores. See chunk.cuh.

mod delta_rule;
mod scan;

use celer_core::{DType, KernelChoice, Rows};
use celer_gpu_kernels::{
    Builder, DeviceStep, Hardware, KernelSource, KernelStruct, Launch, QUERY_RUN, RowsArg, Tensor, WARP_SIZE,
    kernel_struct,
};

use crate::hardware::padded_row_bytes;

const CHUNK_TOKENS: usize = 64;
/// The side of the squares that the kernels multiply. A computing warp takes this many of a head's channels.
const TILE: usize = 16;
const COPYING_WARPS: usize = CHUNK_TOKENS / TILE;
/// An SM has this many tensor cores. More computing warps in a block would only wait for each other.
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

/// The size of a `TokenTile`.
fn tile_bytes(width: usize) -> usize {
    CHUNK_TOKENS * padded_row_bytes(width)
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

impl Sizes {
    fn queries_and_keys_bytes(&self) -> usize {
        2 * tile_bytes(self.state_width)
    }
}

/// A kernel that includes chunk.cuh. It checks that it has enough shared memory.
struct ChunkKernel {
    source: KernelSource,
    warps: usize,
    shared_bytes: usize,
    /// The blocks along the grid's x.
    blocks: usize,
}

impl ChunkKernel {
    fn for_terms(source: KernelSource, sizes: Sizes) -> Self {
        let shared_bytes =
            sizes.queries_and_keys_bytes() + CHUNK_TOKENS * sizes.token_floats * size_of::<f32>();
        Self { source, warps: COPYING_WARPS, shared_bytes, blocks: sizes.heads }
    }

    fn for_pipeline(source: KernelSource, sizes: Sizes, most_warps: usize, hardware: &Hardware) -> Self {
        let divides_heads = |warps: &usize| sizes.head_channels.is_multiple_of(warps * TILE);
        let computing_warps = (1..=most_warps).rfind(divides_heads).unwrap_or(1);
        let channels = computing_warps * TILE;
        let stage_bytes = sizes.queries_and_keys_bytes()
            + sizes.channel_inputs * tile_bytes(channels)
            + tile_bytes(sizes.terms)
            + CHUNK_TOKENS * FACTORS_BYTES;
        let stages = (hardware.shared_memory / stage_bytes).clamp(1, 2);
        Self {
            source: source.define("BLOCK_CHANNELS", channels).define("STAGES", stages),
            warps: COPYING_WARPS + computing_warps,
            shared_bytes: stages * stage_bytes,
            blocks: sizes.heads * sizes.head_channels / channels,
        }
    }

    fn launch(&self, runs: usize, blocks_per_run: usize) -> Launch {
        let source = self
            .source
            .clone()
            .define("CHUNK_TOKENS", CHUNK_TOKENS)
            .define("SHARED_BYTES", self.shared_bytes);
        source.launch([self.blocks, runs, blocks_per_run], self.warps * WARP_SIZE).shared(self.shared_bytes)
    }
}

/// The kernels of one recurrence.
struct ChunkKernels {
    sizes: Sizes,
    terms: ChunkKernel,
    pipeline: ChunkKernel,
    /// Its blocks have half the channels. They are quicker, as long as there are SMs for them all.
    narrow_pipeline: ChunkKernel,
    processors: usize,
    can_copy_inputs: bool,
}

impl ChunkKernels {
    /// `copied` is the inputs that the kernels copy to tiles.
    fn new(
        builder: &mut Builder,
        sizes: Sizes,
        copied: &[Tensor],
        terms: KernelSource,
        pipeline: KernelSource,
    ) -> Self {
        let row_bytes = sizes.heads * (sizes.terms * DType::Bf16.bytes() + FACTORS_BYTES);
        builder.need_workspace(builder.max_rows(Rows::Tokens) * row_bytes);
        let hardware = builder.hardware();
        Self {
            sizes,
            terms: ChunkKernel::for_terms(terms, sizes),
            narrow_pipeline: ChunkKernel::for_pipeline(
                pipeline.clone(),
                sizes,
                MAX_COMPUTING_WARPS / 2,
                hardware,
            ),
            pipeline: ChunkKernel::for_pipeline(pipeline, sizes, MAX_COMPUTING_WARPS, hardware),
            processors: hardware.processors,
            can_copy_inputs: copied.iter().all(Tensor::is_aligned_bf16),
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

    /// Takes the step's long spans in chunks if it may. `sequential` does the rest: the short spans, and as many
    /// runs as it is given.
    fn launches(
        &self,
        step: &DeviceStep,
        args: impl KernelStruct,
        sequential: impl Fn(usize) -> Launch,
    ) -> Vec<Launch> {
        let runs = step.shape.runs;
        // A chunk rounds in its own way, so the results depend on where a step cuts a prompt.
        let may_chunk = self.can_copy_inputs && step.shape.kernel_choice == KernelChoice::BySize;
        if runs == 0 || !may_chunk {
            return vec![sequential(runs)];
        }
        let is_narrow = step.shape.sequences == 1 && self.narrow_pipeline.blocks <= self.processors;
        let pipeline = if is_narrow { &self.narrow_pipeline } else { &self.pipeline };
        let chunked = [self.terms.launch(runs, QUERY_RUN / CHUNK_TOKENS), pipeline.launch(runs, 1)];
        let short_spans = (step.shape.short_rows > 0).then(|| sequential(0));
        chunked.into_iter().map(|launch| launch.args(args)).chain(short_spans).collect()
    }
}
