//! Attention for any head size.

use anyhow::Result;
use celer_core::ops::{self, Attention};
use celer_core::{Call, KernelChoice, PagedId};

use crate::provider::NAME;
use crate::{
    Address, Builder, CacheArg, DeviceStep, KernelSource, Launch, Launcher, RowsArg, SHORT_SPAN, ScoringArg,
    SplitMerge, SplitsArg, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::ATTENTION, NAME, |builder, call| portable_attention(builder, call, false));

const WARPS: usize = 8;
/// The elements of queries and of sums that a warp can keep in registers.
const WARP_ELEMENTS: usize = 2304;
const LARGEST_GQA_GROUP: usize = 8;
const MAX_SPLITS: usize = 32;
const MIN_SPLIT_KEYS: i32 = 128;
/// This many blocks for each processor fill the GPU.
const BLOCKS_PER_PROCESSOR: usize = 4;

kernel_struct! {
    struct AttentionArgs {
        rows: Address as "const Row*",
        /// The indices of the rows that attend, or null if all do.
        listed: Address as "const u32*",
        splits: SplitsArg,
        q: RowsArg as "Rows<Q>",
        cache: CacheArg as "KvCache",
        scoring: ScoringArg,
        y: RowsArg as "Rows<Y>",
    }
}

impl CacheArg {
    pub fn new(builder: &Builder, cache: PagedId) -> Result<Self> {
        let window = cache.layout.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        Ok(Self {
            data: builder.paged(cache)?,
            pool: cache.pool as i32,
            heads: cache.layout.heads as i32,
            window: window as i32,
        })
    }
}

impl ScoringArg {
    pub fn new(builder: &mut Builder, attention: &Attention) -> Result<Self> {
        let sinks = builder.vector(attention.sinks)?;
        Ok(Self { sinks, scale: attention.scale, cap: attention.cap.unwrap_or(0.0) })
    }
}

/// Gives a kernel the macros that describe a cache.
pub fn with_cache(kernel: KernelSource, builder: &Builder, cache: PagedId) -> KernelSource {
    let layout = cache.layout;
    kernel
        .define("CACHE", builder.storage(cache))
        .define("KEY_DIM", layout.key_dim)
        .define("VALUE_DIM", layout.value_dim())
        .define("OWN_VALUE_DIM", layout.head_width() - layout.key_dim)
        .define("SHARED_DIM", layout.shared_dim())
}

/// The portable kernels' launcher. With `short_only`, it leaves the runs of long spans to a backend's own kernel.
pub fn portable_attention(builder: &mut Builder, call: &Call, short_only: bool) -> Result<Launcher> {
    let attention = PortableAttention::new(builder, call)?;
    Ok(Box::new(move |step, out| {
        if !short_only {
            attention.launch(step, step.shape.rows, Address::NULL, out);
        } else if step.shape.short_rows > 0 {
            attention.launch(step, step.shape.short_rows, step.short_rows, out);
        }
    }))
}

/// One call, ready to launch.
struct PortableAttention {
    attend: KernelSource,
    merge: SplitMerge,
    q: RowsArg,
    y: RowsArg,
    cache: CacheArg,
    scoring: ScoringArg,
    heads: usize,
    /// The query heads that one block takes. They share a KV head.
    gqa_group: usize,
    blocks_wanted: usize,
}

impl PortableAttention {
    fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let op = call.node.expect(ops::ATTENTION)?;
        let layout = op.cache.layout;
        let [q] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        let heads = q.width / layout.key_dim;
        let gqa_group = gqa_group(heads / layout.heads, layout.key_dim + layout.value_dim());
        let merge = SplitMerge::new(builder, op, y)?;
        let partial_bytes = merge.partial_bytes();

        let attend = KernelSource::new(kernel_file!("attention.cu"), "attention")
            .define("Q", q.dtype)
            .define("Y", y.dtype)
            .define("GQA_GROUP", gqa_group)
            .define("WARPS", WARPS)
            .define("LOOKS_AHEAD", op.looks_ahead)
            .define("PARTIAL_BYTES", partial_bytes);
        let attention = Self {
            attend: with_cache(attend, builder, op.cache),
            merge,
            q: q.arg(),
            y: y.arg(),
            cache: CacheArg::new(builder, op.cache)?,
            scoring: ScoringArg::new(builder, op)?,
            heads,
            gqa_group,
            blocks_wanted: BLOCKS_PER_PROCESSOR * builder.hardware().processors,
        };
        let plan = builder.plan;
        let mut need_partials = |rows: usize, choice| {
            let splits = attention.splits(rows, choice);
            if splits > 1 {
                builder.need_workspace(rows * heads * splits * partial_bytes);
            }
        };
        for rows in 1..=plan.limits.rows {
            need_partials(rows, KernelChoice::BySize);
        }
        if plan.deterministic {
            need_partials(plan.limits.decode_rows(), KernelChoice::Decode);
        }
        Ok(attention)
    }

    /// How many ways each row's keys are split, so that there are enough blocks to fill the GPU.
    fn splits(&self, rows: usize, choice: KernelChoice) -> usize {
        let rows = match choice {
            KernelChoice::Prefill => return 1,
            // More splits would suit a row that is alone, and fewer a crowd.
            KernelChoice::Decode => SHORT_SPAN,
            // A few rows are split as one row is, so that each one's result is bit-identical to its result alone.
            KernelChoice::BySize if rows <= SHORT_SPAN => 1,
            KernelChoice::BySize => rows,
        };
        let blocks = rows * self.heads / self.gqa_group;
        (self.blocks_wanted / blocks).clamp(1, MAX_SPLITS)
    }

    fn launch(&self, step: &DeviceStep, rows: usize, listed: Address, out: &mut Vec<Launch>) {
        let &Self { q, y, cache, scoring, heads, .. } = self;
        let count = self.splits(rows, step.shape.kernel_choice);
        let partials = if count > 1 { step.workspace } else { Address::NULL };
        let splits = SplitsArg { partials, most: count as i32, min_keys: MIN_SPLIT_KEYS };

        let args = AttentionArgs { rows: step.rows, listed, splits, q, cache, scoring, y };
        out.push(self.attend.launch([rows, heads / self.gqa_group, count], WARPS * WARP_SIZE).args(args));
        if count > 1 {
            out.push(self.merge.launch(step, rows, listed, splits));
        }
    }
}

/// The largest even share of a KV head's query heads that fits a warp's registers.
fn gqa_group(heads_per_kv_head: usize, elements_per_head: usize) -> usize {
    let most = (WARP_ELEMENTS / elements_per_head).min(LARGEST_GQA_GROUP);
    (1..=most).rfind(|&count| heads_per_kv_head.is_multiple_of(count)).unwrap_or(1)
}
