//! The launch of gemv.cu, the matmul for one matrix and very few rows.

use celer_gpu_kernels::{
    EpilogueArg, Launch, RowsArg, TILE_ROWS, Tensor, TiledMatrixArg, kernel_file, kernel_struct,
};

use super::problem::{CHUNK_BYTES, Problem};
use super::streaming;
use crate::hardware::ROW_PADDING_BYTES;
use crate::megakernel::{CONSUMER_THREADS, CONSUMER_WARPS, Phase};

/// Every block reads the whole input for each of its passes. With more rows than this, that costs more than the
/// exchange between the blocks of skinny_gemm.cu does.
pub(super) const MAX_ROWS: usize = 2;

kernel_struct! {
    struct GemvArgs {
        w: TiledMatrixArg,
        x: RowsArg as "Rows<bf16>",
        rows: i32,
        stages_in_flight: i32,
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
    fn choose(problem: &Problem, input_rows: usize) -> Self {
        let matrix = problem.matrix();
        let heights = 1..=streaming::warp_tile_rows(problem);
        let pass_tiles = heights.min_by_key(|&tiles| cost(problem, tiles)).unwrap_or(1);
        let whole_share =
            matrix.chunks().div_ceil(CONSUMER_WARPS).next_multiple_of(streaming::shortest_run(problem));
        let warp_chunks = (streaming::warp_tiles(problem) / pass_tiles).min(whole_share);
        Self { pass_tiles, warp_chunks, input_rows }
    }

    fn weight_bytes(&self, problem: &Problem) -> usize {
        self.pass_tiles * CONSUMER_WARPS * self.warp_chunks * problem.matrix().tile_bytes()
    }

    fn bytes(&self, problem: &Problem) -> usize {
        let chunks = CONSUMER_WARPS * self.warp_chunks;
        self.weight_bytes(problem) + self.input_rows * (chunks * CHUNK_BYTES + ROW_PADDING_BYTES)
    }

    /// The part of the kernel's `SharedMemory` that is used.
    fn shared_bytes(&self) -> usize {
        let partial_sums = self.input_rows * CONSUMER_WARPS * self.pass_tiles * TILE_ROWS;
        (MAX_ROWS + partial_sums) * size_of::<f32>()
    }
}

/// The time of the busiest SM with passes that are this many tiles high, in no particular unit. Taller passes
/// read the input less often, but are harder to share out evenly.
fn cost(problem: &Problem, pass_tiles: usize) -> usize {
    const TILE_ROW_COST: usize = 4;
    const INPUT_COST: usize = 1;
    let passes = problem.matrix().tile_rows().div_ceil(pass_tiles);
    passes.div_ceil(problem.hardware.processors) * (pass_tiles * TILE_ROW_COST + INPUT_COST)
}

/// The length of the runs in which the warps take K, which settles the order of the sums.
pub(super) fn warp_chunks(problem: &Problem) -> usize {
    StageShape::choose(problem, 1).warp_chunks
}

/// A launch that only the [megakernel](crate::megakernel) can run. `x` must be aligned bf16, in whole tiles.
pub(super) fn launch(problem: &Problem, rows: usize, x: Tensor) -> Launch {
    let stage = StageShape::choose(problem, rows);
    let args = GemvArgs {
        w: problem.matrix().arg(),
        x: x.arg(),
        rows: rows as i32,
        stages_in_flight: streaming::stages_in_flight(stage.weight_bytes(problem)).into(),
        epilogue: problem.operands.epilogue,
    };
    problem
        .kernel(kernel_file!("gemv.cu"), "gemv")
        .define("MAX_ROWS", MAX_ROWS)
        .define("PASS_TILES", stage.pass_tiles)
        .define("WARP_CHUNKS", stage.warp_chunks)
        .launch([problem.hardware.processors, 1, 1], CONSUMER_THREADS)
        .shared(stage.shared_bytes())
        .args(args)
        .attach(Phase::Streaming {
            stage_bytes: stage.bytes(problem),
            routing: None,
            ports: problem.ports(rows, x),
        })
}
