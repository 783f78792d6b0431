//! Attention for any head size.

use anyhow::Result;
use celer_core::ops::{self, Attention};
use celer_core::{Call, PagedId};

use super::provide;
use crate::structs::SplitsArg;
use crate::{Address, Builder, CacheArg, KernelSource, Launcher, SHORT_SPAN, ScoringArg, kernel_file};

provide!(ops::ATTENTION, |builder, call| portable_attention(builder, call, false));

impl CacheArg {
    pub fn new(builder: &Builder, cache: PagedId) -> Result<Self> {
        Ok(Self {
            data: builder.paged(cache)?,
            pool: cache.pool as i32,
            heads: cache.layout.heads as i32,
            window: window(cache) as i32,
        })
    }
}

impl ScoringArg {
    pub fn new(builder: &mut Builder, attention: &Attention) -> Result<Self> {
        Ok(Self {
            sinks: builder.vector(attention.sinks)?,
            scale: attention.scale,
            cap: attention.cap.unwrap_or(0.0),
        })
    }
}

/// The elements of queries and of sums that a team can keep in registers.
const TEAM_ELEMENTS: usize = 2304;
const MOST_SHARERS: usize = 8;
const MOST_SPLITS: usize = 32;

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

/// With `short_only` it leaves the runs of long spans to a backend's own kernel.
pub fn portable_attention(builder: &mut Builder, call: &Call, short_only: bool) -> Result<Launcher> {
    let attention = call.node.expect(ops::ATTENTION)?;
    let layout = attention.cache.layout;
    let ([q], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let (heads, value_dim) = (q.width / layout.key_dim, layout.value_dim());
    let most_sharers = (TEAM_ELEMENTS / (layout.key_dim + value_dim)).min(MOST_SHARERS);
    let sharers =
        (1..=most_sharers).rfind(|&count| (heads / layout.heads).is_multiple_of(count)).unwrap_or(1);
    let kernel =
        with_cache(KernelSource::new(kernel_file!("attention.cu"), "attention"), builder, attention.cache)
            .define("Q", q.dtype)
            .define("Y", y.dtype)
            .define("GQA_GROUP", sharers);
    let merge = KernelSource::new(kernel_file!("merge_splits.cu"), "merge_splits")
        .define("VALUE_DIM", value_dim)
        .define("Y", y.dtype);
    let (cache, scoring) = (CacheArg::new(builder, attention.cache)?, ScoringArg::new(builder, attention)?);

    // Enough blocks to fill the GPU. Few rows are split alike however many they are, so that they give the same bytes.
    let blocks_wanted = 4 * builder.hardware().processors;
    let splits = move |rows: usize| {
        let rows = if rows <= SHORT_SPAN { 1 } else { rows };
        (blocks_wanted / (rows * heads / sharers)).clamp(1, MOST_SPLITS)
    };
    let split_rows =
        (1..=builder.plan.limits.rows).filter(|&rows| splits(rows) > 1).map(|rows| rows * splits(rows));
    builder.need_workspace(split_rows.max().unwrap_or(0) * heads * (value_dim + 2) * size_of::<f32>());

    let window = window(attention.cache);
    Ok(Box::new(move |step, out| {
        let (rows @ 1.., listed) = (match short_only {
            true => (step.shape.short_rows, step.short_rows),
            false => (step.shape.rows, Address::NULL),
        }) else {
            return;
        };
        let count = splits(rows);
        let splits = SplitsArg {
            partials: if count > 1 { step.workspace } else { Address::NULL },
            most: count as i32,
        };
        let launch =
            kernel.launch([rows, heads / sharers, count], 256).arg(step.rows).arg(listed).arg(splits);
        out.push(launch.arg(q).arg(cache).arg(scoring).arg(y));
        if count > 1 {
            let launch = merge.launch([rows, heads, 1], 128).arg(step.rows).arg(listed).arg(splits);
            out.push(launch.int(window).arg(scoring).arg(y));
        }
    }))
}

/// A cache's window, as an `int`.
fn window(cache: PagedId) -> usize {
    cache.layout.window.unwrap_or(usize::MAX).min(i32::MAX as usize)
}
