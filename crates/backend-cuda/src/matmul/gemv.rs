//! The launch of gemv.cu, the matmul for a few rows.

use celer_core::BATCH_INVARIANT_ROWS;
use celer_gpu_kernels::{
    EpilogueArg, Launch, RowsArg, SlotsArg, TILE_ROWS, Tensor, TiledMatrixArg, kernel_file, kernel_struct,
};

use super::problem::{CHUNK_BYTES, Problem};
use crate::hardware::ROW_PADDING_BYTES;
use crate::megakernel::{CONSUMER_THREADS, CONSUMER_WARPS, Phase};

/// A stage's weights should be enough to keep the warps busy, and few enough that the ring holds several stages.
const TARGET_STAGE_BYTES: usize = 20_000;
/// The most tiles that a warp takes from one stage.
const MAX_WARP_TILES: usize = 4;

kernel_struct! {
    struct GemvArgs {
        w: TiledMatrixArg,
        x: RowsArg as "Rows<bf16>",
        slots: SlotsArg,
        rows: i32,
        epilogue: EpilogueArg,
    }
}

/// The size of a stage of the ring. gemv.cu has a diagram.
struct StageShape {
    /// Its height in tiles, which is also that of a pass.
    pass_tiles: usize,
    /// The columns of tiles that each warp takes from it.
    warp_chunks: usize,
    input_rows: usize,
}

impl StageShape {
    fn choose(problem: &Problem, rows: usize) -> Self {
        let matrix = problem.matrix();
        // Each matrix of a stack meets only one item at a time.
        let input_rows = if problem.is_stack() { 1 } else { rows };
        let warp_tiles =
            (TARGET_STAGE_BYTES / (CONSUMER_WARPS * matrix.tile_bytes())).clamp(1, MAX_WARP_TILES);
        let pass_tiles = (1..=warp_tiles).min_by_key(|&tiles| cost(problem, tiles)).unwrap_or(1);

        // With several rows, the inputs of a wider stage would crowd the weights out of the ring.
        let max_chunks = if input_rows > 1 { 2 } else { MAX_WARP_TILES };
        let useful_chunks = matrix.chunks().div_ceil(CONSUMER_WARPS);
        let warp_chunks = (warp_tiles / pass_tiles).min(useful_chunks).min(max_chunks);
        Self { pass_tiles, warp_chunks, input_rows }
    }

    fn bytes(&self, problem: &Problem) -> usize {
        let chunks = CONSUMER_WARPS * self.warp_chunks;
        let weight_bytes = self.pass_tiles * chunks * problem.matrix().tile_bytes();
        weight_bytes + self.input_rows * (chunks * CHUNK_BYTES + ROW_PADDING_BYTES)
    }

    /// The part of the kernel's `SharedMemory` that is used.
    fn shared_bytes(&self) -> usize {
        let partial_sums = self.input_rows * CONSUMER_WARPS * self.pass_tiles * TILE_ROWS;
        (BATCH_INVARIANT_ROWS + partial_sums) * size_of::<f32>()
    }
}

/// The time of the busiest SM with passes that are this many tiles high, in no particular unit. Taller passes
/// read the input less often, but are harder to share out evenly.
fn cost(problem: &Problem, pass_tiles: usize) -> usize {
    const TILE_ROW_COST: usize = 4;
    const INPUT_COST: usize = 1;
    // This assumes one input row, since each new variant means compiling the whole megakernel again.
    let passes = problem.items(1) * problem.matrix().tile_rows().div_ceil(pass_tiles);
    passes.div_ceil(problem.hardware.processors) * (pass_tiles * TILE_ROW_COST + INPUT_COST)
}

/// A launch that only the [megakernel](crate::megakernel) can run. `x` must be aligned bf16, in whole tiles.
pub(super) fn launch(problem: &Problem, rows: usize, x: Tensor, slots: SlotsArg) -> Launch {
    let stage = StageShape::choose(problem, rows);
    let args = GemvArgs {
        w: problem.matrix().arg(),
        x: x.arg(),
        slots,
        rows: rows as i32,
        epilogue: problem.operands.epilogue,
    };
    problem
        .kernel(kernel_file!("gemv.cu"), "gemv")
        .define("MAX_ROWS", BATCH_INVARIANT_ROWS)
        .define("PASS_TILES", stage.pass_tiles)
        .define("WARP_CHUNKS", stage.warp_chunks)
        .launch([problem.hardware.processors, 1, 1], CONSUMER_THREADS)
        .shared(stage.shared_bytes())
        .args(args)
        .attach(Phase::Streaming { stage_bytes: stage.bytes(problem) })
}
