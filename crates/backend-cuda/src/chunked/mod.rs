//! The providers of recurrences that take long spans in chunks, on the tensor cores. See chunk.cuh.

mod delta_rule;
mod scan;

use celer_core::{DType, KernelChoice};
use celer_gpu_kernels::{DeviceStep, KernelSource, Launch, Tensor, WARP_SIZE};

use crate::hardware::ROW_PADDING_BYTES;

const CHUNK_TOKENS: usize = 64;
/// The side of the squares that the kernels multiply. Each warp takes this many of a head's channels.
const TILE: usize = 16;
/// With a larger head or state, the tiles would not fit the shared memory of every GPU.
const MAX_DIM: usize = 128;

fn fits_tiles(dim: usize) -> bool {
    dim.is_multiple_of(TILE) && dim <= MAX_DIM
}

fn can_copy_to_tiles(inputs: &[Tensor]) -> bool {
    inputs.iter().all(|input| input.dtype == DType::Bf16 && input.is_aligned())
}

/// The size of a `TokenTile`.
fn tile_bytes(width: usize) -> usize {
    CHUNK_TOKENS * (width * DType::Bf16.bytes() + ROW_PADDING_BYTES)
}

/// A chunk rounds in its own way, so the results depend on where a step cuts a prompt. Not every step may allow that.
fn should_chunk(step: &DeviceStep) -> bool {
    step.shape.runs > 0 && step.shape.kernel_choice == KernelChoice::BySize
}

/// A kernel that includes chunk.cuh.
struct ChunkKernel {
    source: KernelSource,
    threads: usize,
    shared_bytes: usize,
}

impl ChunkKernel {
    /// The kernel checks that `shared_bytes` is enough for its `SharedMemory`.
    fn new(source: KernelSource, warps: usize, shared_bytes: usize) -> Self {
        let threads = warps * WARP_SIZE;
        let source = source
            .define("CHUNK_TOKENS", CHUNK_TOKENS)
            .define("THREADS", threads)
            .define("SHARED_BYTES", shared_bytes);
        Self { source, threads, shared_bytes }
    }

    fn launch(&self, grid: [usize; 3]) -> Launch {
        self.source.launch(grid, self.threads).shared(self.shared_bytes)
    }
}
