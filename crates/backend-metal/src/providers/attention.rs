//! Rotary positions, the cache append and attention.

use anyhow::{Context, Result};
use celer_core::ops::{self, Attention, Rope};
use celer_core::{
    BLOCK_TOKENS, Call, DType, Paged, PagedId, Query, Rows, Storage, Support, Values, View, require,
};
use celer_gpu_runtime::{QUERY_RUN, SHORT_SPAN};

use super::{THREADS, has_matrices, provide};
use crate::blueprint::{Blueprint, SCRATCH, Sliced, entry_parts};
use crate::kernel::Kernel;

provide!(
    ops::ROPE,
    |blueprint, call| rope(
        blueprint,
        call,
        [call.inputs.first(), None, None],
        call.node.attrs(ops::ROPE),
        None
    ),
    |query| require(
        query.graph.shape(query.node.inputs[0]).rows == Rows::Tokens,
        "selected rows have no positions"
    )
);

provide!(ops::KV_APPEND, |blueprint, call| {
    let cache = *call.node.expect(ops::KV_APPEND)?;
    rope(blueprint, call, [None, call.inputs.first(), call.inputs.get(1)], None, Some(cache))
});

provide!(ops::FUSED_ROPE_QK_APPEND, |blueprint, call| {
    let op = call.node.expect(ops::FUSED_ROPE_QK_APPEND)?;
    rope(blueprint, call, [0, 1, 2].map(|index| call.inputs.get(index)), Some(&op.rope), Some(op.cache))
});

provide!(ops::ATTENTION, plain, |query| {
    let layout = query.node.expect(ops::ATTENTION)?.cache.layout;
    require(
        layout.key_dim.max(layout.value_dim()) <= 1024,
        "heads wider than 1,024 don't fit workgroup memory",
    )
});
provide!(ops::ATTENTION, cooperative, suits_matrices, "wgsl-matrices", 10);

/// Keys that attention.wgsl takes at once.
const KEYS: usize = THREADS / 4;
/// The threads that share a head in append_int8.wgsl.
const HEAD_THREADS: usize = 64;

/// Gives a kernel the constants of cache.wgsl.
fn with_layout(kernel: Kernel, layout: Paged, pool: usize, storage: Storage) -> Kernel {
    let [key, own_value, scales] = entry_parts(layout, storage);
    kernel
        .constant("KEY_DIM", layout.key_dim)
        .constant("VALUE_DIM", layout.value_dim())
        .constant("ENTRY", key + own_value + scales)
        .constant("VALUE_START", if own_value == 0 { 0 } else { key })
        .int("pool", pool)
        .int("window", layout.window.unwrap_or(usize::MAX))
}

fn blocks_of(blueprint: &Blueprint, cache: PagedId) -> Result<Sliced> {
    blueprint.paged.get(cache.index).cloned().context("the cache belongs to another graph")
}

/// Turns whichever of the queries and keys there are, if there is a rotation, and caches the keys and values.
fn rope(
    blueprint: &mut Blueprint,
    call: &Call,
    [q, k, v]: [Option<&View>; 3],
    rope: Option<&Rope>,
    cache: Option<PagedId>,
) -> Result<()> {
    let storage = cache.map_or(Storage::Float(blueprint.abilities.cache), |cache| blueprint.storage(cache));
    let (layout, blocks) = match cache {
        Some(cache) => (cache.layout, blocks_of(blueprint, cache)?),
        // The kernel then never touches its cache, so any buffer can stand for it.
        None => {
            let key_dim = rope.context("there is nothing to turn or cache")?.head_dim;
            let layout = Paged { heads: 0, key_dim, values: Values::Own(key_dim), window: None };
            (layout, Sliced { slices: vec![SCRATCH], slice_units: 1, unit_bytes: 0 })
        }
    };
    let tables =
        rope.map(|rope| blueprint.table(&[rope.frequencies(false), rope.frequencies(true)].concat()));
    let (kernel, groups) = match storage {
        Storage::Float(dtype) => {
            let kernel = Kernel::new("rope", THREADS)
                .alias("Cached", dtype)
                .define("CACHED_MAX", if dtype == DType::F16 { "65504.0" } else { "3.4e38" })
                .sliced("cache", &blocks, (dtype, 1), true);
            (kernel, call.inputs.iter().map(|view| view.width).sum::<usize>().div_ceil(THREADS))
        }
        Storage::Int8 => {
            let kernel =
                Kernel::new("append_int8", HEAD_THREADS).sliced("cache", &blocks, (DType::U32, 1), true);
            (kernel, layout.heads + q.map_or(0, |q| q.width.div_ceil(HEAD_THREADS)))
        }
    };
    let kernel = with_layout(kernel, layout, cache.map_or(0, |cache| cache.pool), storage)
        .define("INTERLEAVED", rope.is_some_and(|rope| rope.interleaved))
        .int("start", rope.map_or(0, |rope| rope.start))
        .int("pairs", rope.map_or(0, |rope| rope.frequencies.len()))
        .float("magnitude", rope.map_or(1.0, |rope| rope.magnitude))
        .table("frequencies", tables)
        .value("q", q)
        .value("k", k)
        .value("v", v)
        .value("y", call.outputs.first());
    blueprint.dispatch(kernel, move |step| [step.rows, groups, 1])
}

/// One use of attention.
struct Heads<'a> {
    call: &'a Call,
    op: Attention,
    layout: Paged,
    count: usize,
}

impl<'a> Heads<'a> {
    fn of(call: &'a Call) -> Result<Self> {
        let op = *call.node.expect(ops::ATTENTION)?;
        Ok(Self { call, op, layout: op.cache.layout, count: call.inputs[0].width / op.cache.layout.key_dim })
    }

    /// A kernel with what scores.wgsl needs.
    fn kernel(
        &self,
        blueprint: &mut Blueprint,
        file: &'static str,
        threads: usize,
        splits: usize,
    ) -> Result<Kernel> {
        let storage = blueprint.storage(self.op.cache);
        let (reader, four) = match storage {
            Storage::Float(dtype) => ("cached_floats", (dtype, 4)),
            Storage::Int8 => ("cached_int8", (DType::U32, 1)),
        };
        Ok(with_layout(Kernel::new(file, threads).choose(reader), self.layout, self.op.cache.pool, storage)
            .constant("KEYS", KEYS)
            .constant("SPLITS", splits)
            .int("cache_heads", self.layout.heads)
            .float("scale", self.op.scale)
            .float("cap", self.op.cap.unwrap_or(0.0))
            .table("sinks", blueprint.vector(self.op.sinks)?)
            .sliced("cache", &blocks_of(blueprint, self.op.cache)?, four, false)
            .value("q", &self.call.inputs[0])
            .value("y", &self.call.outputs[0]))
    }

    /// attention.wgsl, for short spans if it has splits, with its grid's second dimension.
    fn by_row(&self, blueprint: &mut Blueprint, splits: Option<usize>) -> Result<(Kernel, usize)> {
        let teams = (THREADS / self.layout.value_dim().div_ceil(4)).min(KEYS);
        let kernel = (self.kernel(blueprint, "attention", THREADS, splits.unwrap_or(1))?)
            .define("SHORT", splits.is_some())
            .constant("KEY_EACH", self.layout.key_dim.div_ceil(16))
            .constant("VALUE_TEAMS", teams)
            .constant("VALUE_EACH", KEYS.div_ceil(teams))
            .buffer("partials", "f32", blueprint.workspace("partials", 0)?);
        Ok((kernel, self.layout.heads * (self.count / self.layout.heads).div_ceil(4)))
    }

    /// Adds the dispatches for the rows of short spans, whose keys are split among workgroups.
    fn add_short(&self, blueprint: &mut Blueprint) -> Result<()> {
        const MERGE_THREADS: usize = 64;
        /// Partial results that one row may have. Many or wide heads fill the GPU with fewer splits.
        const ROW_PARTIALS: usize = 1 << 17;
        let (heads, dim, limits) = (self.count, self.layout.value_dim(), &blueprint.plan.limits);
        let splits = (ROW_PARTIALS / (heads * dim)).clamp(1, 16);
        let rows = limits.rows.min(limits.spans * SHORT_SPAN);
        let partials = blueprint.workspace("partials", 4 * rows * heads * splits * (dim + 2))?;
        let (kernel, fours) = self.by_row(blueprint, Some(splits))?;
        blueprint.dispatch(kernel, move |step| {
            [step.shape.short_rows, fours, splits.min(step.longest.div_ceil(KEYS))]
        })?;
        let merge =
            self.kernel(blueprint, "merge", MERGE_THREADS, splits)?.buffer("partials", "f32", partials);
        blueprint.dispatch(merge, move |step| [step.shape.short_rows, heads, dim.div_ceil(MERGE_THREADS)])
    }
}

fn plain(blueprint: &mut Blueprint, call: &Call) -> Result<()> {
    let heads = Heads::of(call)?;
    heads.add_short(blueprint)?;
    let (kernel, fours) = heads.by_row(blueprint, None)?;
    blueprint.dispatch(kernel, move |step| [step.rows.min(QUERY_RUN), fours, step.shape.runs])
}

fn suits_matrices(query: &Query) -> Support {
    has_matrices(query)?;
    let layout = query.node.expect(ops::ATTENTION)?.cache.layout;
    let suits = [layout.key_dim, layout.value_dim()].iter().all(|&dim| dim.is_multiple_of(16) && dim <= 256);
    require(suits, "a head must be a multiple of 16 wide, up to 256")
}

fn cooperative(blueprint: &mut Blueprint, call: &Call) -> Result<()> {
    const PARTS: usize = 4;
    let heads = Heads::of(call)?;
    heads.add_short(blueprint)?;
    let side = blueprint.hardware.matrix_side.context("the GPU has no cooperative matrices")?;
    let threads = PARTS * blueprint.hardware.likely_subgroup;
    let (key_dim, value_dim, count) = (heads.layout.key_dim, heads.layout.value_dim(), heads.count);
    let kernel = (heads.kernel(blueprint, "coop_attention", threads, 1)?.cooperative(side))
        .constant("PARTS", PARTS)
        .constant("KEY_STEPS", key_dim / side)
        .constant("VALUE_STEPS", value_dim / side)
        .constant("BLOCK_STEPS", BLOCK_TOKENS / side)
        .constant("STAGE_EACH", (BLOCK_TOKENS * key_dim.max(value_dim)).div_ceil(4 * threads));
    blueprint.dispatch(kernel, move |step| {
        [step.rows.min(QUERY_RUN).div_ceil(PARTS * side), count, step.shape.runs]
    })
}
