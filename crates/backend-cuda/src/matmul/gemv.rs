//! The launch of gemv.cu, the matmul for one matrix and very few rows.

use celer_gpu_kernels::{
    EpilogueArg, Launch, RowsArg, TILE_ROWS, Tensor, TiledMatrixArg, kernel_file, kernel_struct,
};

use super::adapters::AdaptersArg;
use super::problem::{CHUNK_BYTES, Problem};
use super::streaming;
use crate::hardware::ROW_PADDING_BYTES;
use crate::megakernel::{CONSUMER_THREADS, CONSUMER_WARPS, Phase, Ports, Region, SideBySide};

/// Every block reads the whole input for each of its passes. With more rows than this, that costs more than the
/// exchange between the blocks of skinny_gemm.cu does.
pub(super) const MAX_ROWS: usize = 2;

kernel_struct! {
    struct GemvArgs {
        w: TiledMatrixArg,
        x: RowsArg as "Rows<bf16>",
        rows: i32,
        stages_in_flight: i32,
        /// The blocks that share its passes.
        first_block: i32,
        blocks: i32,
        epilogue: EpilogueArg,
        adapters: AdaptersArg,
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
        let (_, pass_tiles) = best_pass(problem, problem.gemv_blocks.len());
        let run = streaming::shortest_run(problem);
        let whole_share = matrix.chunks().div_ceil(CONSUMER_WARPS).next_multiple_of(run);
        let most_chunks = (streaming::most_warp_tiles(problem) / pass_tiles).min(whole_share);
        // A warp takes whole pairs of twins, or else a single chunk.
        let warp_chunks = (most_chunks / run * run).max(1);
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

/// The time of the busiest of some blocks, in no particular unit, and the height of pass that gives it. Taller passes read
/// the input less often, but are harder to share out evenly.
fn best_pass(problem: &Problem, blocks: usize) -> (usize, usize) {
    const TILE_ROW_COST: usize = 4;
    const INPUT_COST: usize = 1;
    let matrix = problem.matrix();
    let cost = |pass_tiles: usize| {
        let waves = matrix.tile_rows().div_ceil(pass_tiles).div_ceil(blocks);
        waves * (pass_tiles * TILE_ROW_COST + INPUT_COST) * matrix.tile_bytes()
    };
    let heights = 1..=streaming::most_warp_tiles(problem);
    heights.map(|pass_tiles| (cost(pass_tiles), pass_tiles)).min().unwrap_or((0, 1))
}

/// Divides the blocks between two matmuls that run [side by side](launch_side_by_side), so that both end soon.
pub(super) fn share_blocks(first: &mut Problem, second: &mut Problem) {
    let blocks = first.hardware.processors;
    let time = |&border: &usize| best_pass(first, border).0.max(best_pass(second, blocks - border).0);
    let border = (1..blocks).min_by_key(time).unwrap_or(1);
    (first.gemv_blocks, second.gemv_blocks) = (0..border, border..blocks);
}

/// The length of the runs in which the warps take K, which settles the order of the sums.
pub(super) fn warp_chunks(problem: &Problem) -> usize {
    StageShape::choose(problem, 1).warp_chunks
}

/// A launch that only the [megakernel](crate::megakernel) can run. `x` must be aligned bf16, in whole tiles.
pub(super) fn launch(problem: &Problem, rows: usize, x: Tensor) -> Launch {
    let (launch, stage_bytes) = launch_and_stage_bytes(problem, rows, x);
    launch.attach(Phase::Streaming { stage_bytes, routing: None, ports: problem.ports(rows, x) })
}

/// One phase for two matmuls of one such input, whose results together are `result`.
pub(super) fn launch_side_by_side(first: &Problem, second: &Problem, rows: usize, result: Tensor) -> Launch {
    let x = first.operands.x;
    let (launch, first_stage_bytes) = launch_and_stage_bytes(first, rows, x);
    let (other, second_stage_bytes) = launch_and_stage_bytes(second, rows, x);
    let phase = Phase::Streaming {
        stage_bytes: first_stage_bytes.max(second_stage_bytes),
        routing: None,
        ports: Ports { output: Region::of(result, rows), ..first.ports(rows, x) },
    };
    let shared_bytes = launch.shared.max(other.shared) as usize;
    launch.shared(shared_bytes).attach(SideBySide { phase, other, first_block: second.gemv_blocks.start })
}

fn launch_and_stage_bytes(problem: &Problem, rows: usize, x: Tensor) -> (Launch, usize) {
    let stage = StageShape::choose(problem, rows);
    let args = GemvArgs {
        w: problem.matrix().arg(),
        x: x.arg(),
        rows: rows as i32,
        stages_in_flight: streaming::stages_in_flight(problem, stage.weight_bytes(problem)).into(),
        first_block: problem.gemv_blocks.start as i32,
        blocks: problem.gemv_blocks.len() as i32,
        epilogue: problem.operands.epilogue,
        adapters: problem.adapters_arg(),
    };
    let launch = problem
        .kernel(kernel_file!("gemv.cu"), "gemv")
        .define("MAX_ROWS", MAX_ROWS)
        .define("PASS_TILES", stage.pass_tiles)
        .define("WARP_CHUNKS", stage.warp_chunks)
        .launch([problem.hardware.processors, 1, 1], CONSUMER_THREADS)
        .shared(stage.shared_bytes())
        .args(args);
    (launch, stage.bytes(problem))
}
