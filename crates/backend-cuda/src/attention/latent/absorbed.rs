//! Latent attention in its absorbed form, in which every head has the same key, and the value is the start of that.

use anyhow::Result;
use celer_core::{BLOCK_TOKENS, Call, Provider, Query, Support, Values, inventory, ops, require};
use celer_gpu_kernels::{
    Address, Build, Builder, CacheArg, DeviceStep, KernelSource, Launch, Launcher, QUERY_RUN, RowsArg,
    SplitMerge, SplitsArg, WARP_SIZE, kernel_file, kernel_struct, with_cache,
};

use crate::KERNEL_SET;
use crate::attention::splitting::Splitting;
use crate::attention::{HEAD_DIM_STEP, TILE_QUERIES};
use crate::hardware::padded_row_bytes;

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: ops::ATTENTION.name,
    name: "cuda-latent",
    priority: 9,
    supports,
    build: &(build as Build),
});

const WARPS: usize = 8;
/// DeepSeek's sizes, which every published model has, fill the registers and the shared memory of an RTX card.
const MAX_KEY_DIM: usize = 576;
const MAX_VALUE_DIM: usize = 512;
/// The tiles of queries that a block has registers for. It has fewer registers as a phase of the megakernel.
const PREFILL_Q_TILES: usize = 4;
const DECODE_Q_TILES: usize = 1;

kernel_struct! {
    #[derive(Default)]
    struct LatentAttentionArgs {
        rows: Address as "const Row*",
        runs: Address as "const QueryRun*",
        /// The indices of the rows of short spans, or null if those are all the step's rows.
        short_rows: Address as "const u32*",
        short_row_count: i32,
        scale: f32,
        splits: SplitsArg,
        q: RowsArg as "Rows<Q>",
        cache: CacheArg as "KvCache",
        y: RowsArg as "Rows<bf16>",
    }
}

pub(super) fn supports(query: &Query) -> Support {
    let attention = query.node.expect(ops::ATTENTION)?;
    let layout = attention.cache.layout;
    require(layout.heads == 1 && matches!(layout.values, Values::KeyPrefix(_)), "the cache is not latent")?;
    let fits = |dim: usize, most: usize| dim.is_multiple_of(HEAD_DIM_STEP) && dim <= most;
    require(fits(layout.key_dim, MAX_KEY_DIM), "the key's size is not 16, 32, ... 576")?;
    require(fits(layout.value_dim(), MAX_VALUE_DIM), "the latent's size is not 16, 32, ... 512")?;
    let is_plain = layout.window.is_none() && attention.cap.is_none() && attention.sinks.is_none();
    require(!attention.looks_ahead, "it looks ahead")?;
    require(is_plain, "it has a window, a soft cap or sinks")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let attention = LatentAttention::new(builder, call)?;
    Ok(Box::new(move |step, out| {
        if step.shape.runs > 0 {
            out.push(attention.prefill(step));
        }
        if step.shape.short_rows > 0 {
            attention.decode(step, out);
        }
    }))
}

/// A kernel that includes latent_attention.cuh.
struct LatentKernel {
    source: KernelSource,
    /// The pairs of a row and a head that a block takes at once.
    queries: usize,
    shared_bytes: usize,
}

impl LatentKernel {
    fn new(source: KernelSource, q_tiles: usize, key_dim: usize) -> Self {
        let queries = q_tiles * TILE_QUERIES;
        // These are the parts of the kernel's `SharedMemory`, and it checks that they are enough.
        let pages = 2 * BLOCK_TOKENS * padded_row_bytes(key_dim);
        let partial_scores = WARPS * TILE_QUERIES * 2 * padded_row_bytes(BLOCK_TOKENS);
        let shared_bytes =
            pages + partial_scores + queries * (padded_row_bytes(BLOCK_TOKENS) + size_of::<f32>());
        let source = source.define("Q_TILES", q_tiles).define("SHARED_BYTES", shared_bytes);
        Self { source, queries, shared_bytes }
    }

    fn launch(&self, grid: [usize; 3], args: LatentAttentionArgs) -> Launch {
        self.source.launch(grid, WARPS * WARP_SIZE).shared(self.shared_bytes).args(args)
    }
}

pub(super) struct LatentAttention {
    prefill: LatentKernel,
    decode: LatentKernel,
    merge: SplitMerge,
    splitting: Splitting,
    heads: usize,
    /// The arguments that are the same in every step.
    args: LatentAttentionArgs,
}

impl LatentAttention {
    pub(super) fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let op = call.node.expect(ops::ATTENTION)?;
        let [q] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        let key_dim = op.cache.layout.key_dim;
        let heads = q.width / key_dim;

        let source = KernelSource::new(kernel_file!("latent_prefill.cu"), "latent_prefill")
            .define("Q", q.dtype)
            .define("ALIGNED_Q", q.is_aligned_bf16())
            .define("HEADS", heads)
            .define("WARPS", WARPS);
        let source = with_cache(source, builder, op.cache);
        let decode = source.sibling(kernel_file!("latent_decode.cu"), "latent_decode");
        let decode = LatentKernel::new(decode, DECODE_Q_TILES, key_dim);
        let prefill = LatentKernel::new(source, PREFILL_Q_TILES, key_dim);

        let merge = SplitMerge::new(builder, op, y)?;
        let groups = heads.div_ceil(decode.queries);
        let splitting = Splitting { processors: builder.hardware().processors, groups };
        builder.need_workspace(splitting.max_row_splits(builder.plan) * heads * merge.partial_bytes());
        let cache = CacheArg::new(builder, op.cache)?;
        let args =
            LatentAttentionArgs { scale: op.scale, q: q.arg(), cache, y: y.arg(), ..Default::default() };
        Ok(Self { prefill, decode, merge, splitting, heads, args })
    }

    pub(super) fn prefill(&self, step: &DeviceStep) -> Launch {
        let groups = (QUERY_RUN * self.heads).div_ceil(self.prefill.queries);
        let args = LatentAttentionArgs { rows: step.rows, runs: step.runs, ..self.args };
        self.prefill.launch([groups, step.shape.runs, 1], args)
    }

    pub(super) fn decode(&self, step: &DeviceStep, out: &mut Vec<Launch>) {
        let rows = step.shape.short_rows;
        let short_rows = step.short_rows_unless_all();
        let most = self.splitting.for_step(&step.shape).splits;
        let partials = if most > 1 { step.workspace } else { Address::NULL };
        let splits = SplitsArg { partials, most: most as i32, min_keys: BLOCK_TOKENS as i32 };
        let args = LatentAttentionArgs {
            rows: step.rows,
            short_rows,
            short_row_count: rows as i32,
            splits,
            ..self.args
        };
        let blocks = (rows * self.splitting.groups * most).min(self.splitting.processors);
        out.push(self.decode.launch([blocks, 1, 1], args).inlinable());
        if most > 1 {
            out.push(self.merge.launch(step, rows, short_rows, splits));
        }
    }
}
