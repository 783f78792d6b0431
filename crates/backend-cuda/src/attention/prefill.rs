//! The launch of prefill_attention.cu, for the rows of long spans.

use celer_core::{BLOCK_TOKENS, DType, Rows};
use celer_gpu_kernels::{
    Address, Builder, CacheArg, DeviceStep, KernelSource, Launch, QUERY_RUN, RowsArg, ScoringArg, Tensor,
    WARP_SIZE, kernel_file, kernel_struct,
};

use super::TILE_QUERIES;
use super::problem::{MAX_WARP_OUTPUT_DIM, Problem};

kernel_struct! {
    struct PrefillAttentionArgs {
        rows: Address as "const Row*",
        /// The rows of each block along the grid's y.
        runs: Address as "const QueryRun*",
        q: RowsArg as "Rows<bf16>",
        cache: CacheArg as "KvCache",
        scoring: ScoringArg,
        y: RowsArg as "Rows<bf16>",
    }
}

pub(super) struct Prefill {
    /// Its blocks, from the largest to the smallest.
    shapes: Vec<BlockShape>,
    processors: usize,
}

struct BlockShape {
    kernel: KernelSource,
    threads: usize,
    blocks_per_run: usize,
    shared_bytes: usize,
}

impl BlockShape {
    fn new(problem: &Problem, queries: usize) -> Self {
        // The tiles are as large as the registers allow. Converting an int8 cache takes some of them.
        let warp_q_tiles = if problem.has_large_heads() { 1 } else { 2 };
        let tile_pages = if problem.has_large_heads() || problem.has_int8_cache() { 1 } else { 2 };
        let tile_keys = tile_pages * BLOCK_TOKENS;
        let kernel = problem
            .kernel(kernel_file!("prefill_attention.cu"), "prefill_attention")
            .define("BLOCK_QUERIES", queries)
            .define("LOOKS_AHEAD", problem.looks_ahead)
            .define("OUTPUT_SLICES", output_slices(problem))
            .define("WARP_Q_TILES", warp_q_tiles)
            .define("KV_TILE_KEYS", tile_keys);
        Self {
            kernel,
            threads: queries / (warp_q_tiles * TILE_QUERIES) * output_slices(problem) * WARP_SIZE,
            blocks_per_run: QUERY_RUN / queries,
            // It holds the queries, a tile of keys and a tile of values.
            shared_bytes: queries * problem.query_row_bytes() + 2 * tile_keys * problem.kv_row_bytes(),
        }
    }
}

fn output_slices(problem: &Problem) -> usize {
    problem.head_dim.div_ceil(MAX_WARP_OUTPUT_DIM)
}

impl Prefill {
    pub(super) fn new(builder: &mut Builder, problem: &Problem) -> Self {
        // This is for the rotated queries.
        builder.need_workspace(builder.max_rows(Rows::Tokens) * problem.inputs.q.width * DType::Bf16.bytes());

        let most_queries = QUERY_RUN / output_slices(problem);
        let mut shapes = vec![BlockShape::new(problem, most_queries)];
        // Only a block for large heads has two warps for each tensor core, and so is quicker with half as many.
        if problem.has_large_heads() {
            shapes.push(BlockShape::new(problem, most_queries / 2));
        }
        let hardware = builder.hardware();
        if shapes.len() > 1 && shapes[0].shared_bytes > hardware.shared_memory {
            shapes.remove(0);
        }
        Self { shapes, processors: hardware.processors }
    }

    /// The smallest blocks that can all run at once, or else the largest. A row's sums are the same in either.
    fn shape_for(&self, head_runs: usize) -> &BlockShape {
        let run_at_once = |shape: &&BlockShape| head_runs * shape.blocks_per_run <= self.processors;
        self.shapes.iter().rfind(run_at_once).unwrap_or(&self.shapes[0])
    }

    /// The kernel does only attention, and reads only aligned bf16 queries. Anything more takes a launch before it.
    pub(super) fn launch(&self, problem: &Problem, step: &DeviceStep, out: &mut Vec<Launch>) {
        let mut q = problem.inputs.q;
        if problem.prepares_inputs || q.dtype != DType::Bf16 || !q.is_aligned() {
            q = Tensor::packed(step.workspace, q.width, DType::Bf16);
            out.push(problem.inputs.launch(step, q));
        }
        let args = PrefillAttentionArgs {
            rows: step.rows,
            runs: step.runs,
            q: q.arg(),
            cache: problem.cache,
            scoring: problem.scoring,
            y: problem.y.arg(),
        };
        let shape = self.shape_for(problem.heads * step.shape.runs);
        let grid = [problem.heads, step.shape.runs, shape.blocks_per_run];
        out.push(shape.kernel.launch(grid, shape.threads).shared(shape.shared_bytes).args(args));
    }
}
