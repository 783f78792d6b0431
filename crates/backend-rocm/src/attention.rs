//! Attention on the matrix cores for long spans, beside the portable kernel for short ones.

use anyhow::Result;
use celer_core::{Call, DType, Paged, Provider, Query, Support, inventory, ops, require, require_device};
use celer_gpu_kernels::{
    Address, Build, Builder, CacheArg, KernelSource, Launcher, QUERY_RUN, RowsArg, ScoringArg, kernel_file,
    kernel_struct, portable_attention, with_cache,
};

use crate::TUNED;
use crate::target::{self, MATRIX_CORES, MMA_DIM};

/// The waves in a block, each of which takes `MMA_DIM` queries.
const WAVES: usize = 4;
const BLOCKS_PER_RUN: usize = QUERY_RUN.div_ceil(WAVES * MMA_DIM);
/// A cache block's keys must fit in LDS.
const MAX_KEY_DIM: usize = 576;
/// A query's output must fit in registers, so wider values are sliced among several blocks.
const MAX_VALUE_SLICE: usize = 256;

kernel_struct! {
    struct FlashAttentionArgs {
        rows: Address as "const Row*",
        runs: Address as "const QueryRun*",
        q: RowsArg as "Rows<bf16>",
        cache: CacheArg as "KvCache",
        scoring: ScoringArg,
        y: RowsArg as "Rows<Y>",
    }
}

inventory::submit!(Provider {
    set: TUNED,
    op: ops::ATTENTION.name,
    name: "rocm-matrix-core",
    priority: 10,
    supports,
    build: &(build as Build),
});

fn supports(query: &Query) -> Support {
    require_device(query.abilities.has(MATRIX_CORES), "a device with matrix cores")?;
    let layout = query.node.expect(ops::ATTENTION)?.cache.layout;
    let fits = layout.key_dim.is_multiple_of(MMA_DIM)
        && layout.value_dim().is_multiple_of(MMA_DIM)
        && layout.key_dim <= MAX_KEY_DIM;
    require(fits, "heads must be multiples of 16, up to 576")
}

/// The elements of a value that one block takes: the most that fit and that divide the value evenly.
fn value_slice(layout: Paged) -> usize {
    let mut slice = MAX_VALUE_SLICE;
    while slice > MMA_DIM && !layout.value_dim().is_multiple_of(slice) {
        slice -= MMA_DIM;
    }
    slice
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let attention = call.node.expect(ops::ATTENTION)?;
    let [q] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    if q.dtype != DType::Bf16 || !q.is_aligned() {
        return portable_attention(builder, call, false);
    }
    let short_rows = portable_attention(builder, call, true)?;

    let layout = attention.cache.layout;
    let heads = q.width / layout.key_dim;
    let slice = value_slice(layout);
    let threads = WAVES * target::wave_size(builder.abilities());
    let kernel = KernelSource::new(kernel_file!("flash_attention.hip"), "flash_attention")
        .define("Y", y.dtype)
        .define("WAVES", WAVES)
        .define("LOOKS_AHEAD", attention.looks_ahead)
        .define("VALUE_SLICE", slice)
        .define("BLOCKS_PER_RUN", BLOCKS_PER_RUN);
    let kernel = with_cache(kernel, builder, attention.cache);
    let cache = CacheArg::new(builder, attention.cache)?;
    let scoring = ScoringArg::new(builder, attention)?;

    Ok(Box::new(move |step, out| {
        short_rows(step, out);
        if step.shape.runs > 0 {
            let grid = [step.shape.runs * BLOCKS_PER_RUN, heads, layout.value_dim() / slice];
            let args = FlashAttentionArgs {
                rows: step.rows,
                runs: step.runs,
                q: q.arg(),
                cache,
                scoring,
                y: y.arg(),
            };
            out.push(kernel.launch(grid, threads).args(args));
        }
    }))
}
