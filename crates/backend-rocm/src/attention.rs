//! Attention on the matrix cores for long spans, beside the portable kernel for short ones.

use anyhow::Result;
use celer_core::{Call, DType, Paged, Provider, Query, Support, inventory, ops, require};
use celer_gpu_kernels::{
    Build, Builder, CacheArg, KernelSource, Launcher, QUERY_RUN, ScoringArg, kernel_file, portable_attention,
    with_cache,
};

use crate::TUNED;
use crate::target::{self, MATRIX_CORES};

/// The side of a matrix instruction, and the waves in a block of flash.hip.
const SIDE: usize = 16;
const WAVES: usize = 4;
const RUN_BLOCKS: usize = QUERY_RUN.div_ceil(WAVES * SIDE);
/// A block of keys must fit shared memory, and a query's sums must fit registers.
const MOST_KEY_DIM: usize = 576;
const MOST_PART: usize = 256;

inventory::submit!(Provider {
    set: TUNED,
    op: ops::ATTENTION.name,
    name: "rocm-matrix-core",
    priority: 10,
    supports,
    build: &(build as Build),
});

fn supports(query: &Query) -> Support {
    celer_core::require_device(query.abilities.has(MATRIX_CORES), "a device with matrix cores")?;
    let layout = query.node.expect(ops::ATTENTION)?.cache.layout;
    let fits = [layout.key_dim, layout.value_dim()].iter().all(|dim| dim.is_multiple_of(SIDE));
    require(fits && layout.key_dim <= MOST_KEY_DIM, "heads must be multiples of 16, up to 576")
}

/// The values that one block takes.
fn part(layout: Paged) -> usize {
    let mut parts = (SIDE..=MOST_PART).rev().step_by(SIDE);
    parts.find(|&part| layout.value_dim().is_multiple_of(part)).unwrap_or(SIDE)
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let attention = call.node.expect(ops::ATTENTION)?;
    let ([q], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    if q.dtype != DType::Bf16 || !q.is_aligned() {
        return portable_attention(builder, call, false);
    }
    let (layout, short_rows) = (attention.cache.layout, portable_attention(builder, call, true)?);
    let kernel =
        with_cache(KernelSource::new(kernel_file!("flash.hip"), "flash_attention"), builder, attention.cache)
            .define("Y", y.dtype)
            .define("PART", part(layout))
            .define("RUN_BLOCKS", RUN_BLOCKS);
    let (cache, scoring) = (CacheArg::new(builder, attention.cache)?, ScoringArg::new(builder, attention)?);
    let threads = WAVES * target::wave(builder.abilities());
    Ok(Box::new(move |step, out| {
        short_rows(step, out);
        if step.shape.runs > 0 {
            let grid =
                [step.shape.runs * RUN_BLOCKS, q.width / layout.key_dim, layout.value_dim() / part(layout)];
            let launch = kernel.launch(grid, threads).arg(step.rows).arg(step.runs);
            out.push(launch.arg(q).arg(cache).arg(scoring).arg(y));
        }
    }))
}
