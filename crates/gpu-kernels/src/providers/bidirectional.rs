//! Attention among the rows of each span, in both directions.

use anyhow::Result;
use celer_core::{Call, Query, Support, ops, require};

use crate::launch::MAX_THREADS;
use crate::provider::NAME;
use crate::structs::SpansArg;
use crate::{
    Address, Builder, DeviceStep, KernelSource, Launch, Launcher, QUERY_RUN, RowsArg, SourceFile, Tensor,
    WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::BIDIRECTIONAL_ATTENTION, NAME, build, 0, supports);

/// The most elements of a head that one lane holds.
const MAX_LANE_DIM: usize = 16;
/// With the largest heads, a tile of keys and one of values take 32 KB of shared memory.
const TILE_KEYS: usize = 8;
/// No step has so many rows, and adding this to one can't overflow.
const NO_RADIUS: usize = 1 << 30;

kernel_struct! {
    struct BidirectionalArgs {
        rows: Address as "const Row*",
        spans: SpansArg,
        q: RowsArg as "Rows<Q>",
        k: RowsArg as "Rows<K>",
        v: RowsArg as "Rows<V>",
        y: RowsArg as "Rows<Y>",
        /// For `HAS_BIAS`: each head's at the distances from `-bias_reach` to `bias_reach`.
        bias: Address as "const float*",
        bias_reach: i32,
        radius: i32,
        scale: f32,
    }
}

fn supports(query: &Query) -> Support {
    let head_dim = query.node.expect(ops::BIDIRECTIONAL_ATTENTION)?.head_dim;
    require(head_dim <= MAX_LANE_DIM * WARP_SIZE, "a head of more than 512 values doesn't fit a warp")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    Ok(Bidirectional::new(builder, call)?.into_portable_launcher())
}

/// One bidirectional attention in device memory, for any kernel that includes bidirectional.cuh.
pub struct Bidirectional {
    pub head_dim: usize,
    /// The queries, the keys and the values.
    pub inputs: [Tensor; 3],
    y: Tensor,
    bias: Address,
    bias_reach: usize,
    radius: usize,
    scale: f32,
}

impl Bidirectional {
    pub fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let op = call.node.expect(ops::BIDIRECTIONAL_ATTENTION)?;
        let (bias, bias_reach) = match &op.bias {
            Some(bias) => (builder.floats(&bias.by_distance(&builder.plan.module)?)?, bias.reach()),
            None => (Address::NULL, 0),
        };
        Ok(Self {
            head_dim: op.head_dim,
            inputs: builder.tensors(&call.inputs),
            y: builder.tensor(&call.outputs[0]),
            bias,
            bias_reach,
            radius: op.radius.unwrap_or(NO_RADIUS).min(NO_RADIUS),
            scale: op.scale,
        })
    }

    /// A kernel with the macros of bidirectional.cuh.
    pub fn kernel(&self, file: SourceFile, entry: &'static str, block_queries: usize) -> KernelSource {
        let [q, k, v] = self.inputs;
        KernelSource::new(file, entry)
            .define("HEAD_DIM", self.head_dim)
            .define("Q", q.dtype)
            .define("K", k.dtype)
            .define("V", v.dtype)
            .define("Y", self.y.dtype)
            .define("BLOCK_QUERIES", block_queries)
            .define("QUERY_RUN", QUERY_RUN)
            .define("HAS_BIAS", self.bias != Address::NULL)
    }

    /// The launch of such a kernel for one step.
    pub fn launch(
        &self,
        kernel: &KernelSource,
        block_queries: usize,
        threads: usize,
        step: &DeviceStep,
    ) -> Launch {
        let [q, k, v] = self.inputs.map(Tensor::arg);
        let args = BidirectionalArgs {
            rows: step.rows,
            spans: SpansArg::new(step),
            q,
            k,
            v,
            y: self.y.arg(),
            bias: self.bias,
            bias_reach: self.bias_reach as i32,
            radius: self.radius as i32,
            scale: self.scale,
        };
        let parts = step.shape.rows.min(QUERY_RUN).div_ceil(block_queries);
        let grid = [step.shape.short_spans + step.shape.runs, self.y.width / self.head_dim, parts];
        kernel.launch(grid, threads).args(args)
    }

    pub fn into_portable_launcher(self) -> Launcher {
        let query_lanes = self.head_dim.div_ceil(MAX_LANE_DIM).next_power_of_two();
        let block_queries = (MAX_THREADS / query_lanes).min(QUERY_RUN / 2);
        let kernel = self
            .kernel(kernel_file!("bidirectional_attention.cu"), "bidirectional_attention", block_queries)
            .define("QUERY_LANES", query_lanes)
            .define("TILE_KEYS", TILE_KEYS);
        Box::new(move |step, out| {
            out.push(self.launch(&kernel, block_queries, block_queries * query_lanes, step))
        })
    }
}
