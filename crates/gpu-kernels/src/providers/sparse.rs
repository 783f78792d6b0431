//! Sparse attention, with its indexer and the pooling of its keys.

use anyhow::Result;
use celer_core::ops::{self, GroupKeys};
use celer_core::{Call, Query, Support, require};

use crate::provider::NAME;
use crate::{
    Address, Builder, CacheArg, KernelSource, Launcher, RowsArg, ScoringArg, WARP_SIZE, kernel_file,
    kernel_struct, provide, with_cache,
};

provide!(ops::POOL_GROUPS, NAME, pool_groups);
provide!(ops::INDEXER, NAME, indexer, 0, supports_indexer);
provide!(ops::SPARSE_ATTENTION, NAME, sparse_attention, 0, supports_attention);

const THREADS: usize = 256;

kernel_struct! {
    struct PoolGroupsArgs {
        rows: Address as "const Row*",
        values: RowsArg as "Rows<V>",
        gates: RowsArg as "Rows<G>",
        /// A row for each place in a group, or null.
        gate_bias: Address as "const float*",
        /// A state for each slot.
        states: Address as "Mean*",
        period: i32,
        y: RowsArg as "Rows<float>",
    }

    struct IndexerArgs {
        rows: Address as "const Row*",
        q: RowsArg as "Rows<Q>",
        /// Absent if every head counts the same.
        weights: RowsArg as "Rows<W>",
        cache: CacheArg as "KvCache",
        period: i32,
        chosen: RowsArg as "Rows<u32>",
    }

    struct SparseAttentionArgs {
        rows: Address as "const Row*",
        q: RowsArg as "Rows<Q>",
        /// Absent if a query sees every whole group.
        chosen: RowsArg as "Rows<u32>",
        cache: CacheArg as "KvCache",
        scoring: ScoringArg,
        period: i32,
        /// For `POOLED`: how many of the latest tokens a query sees.
        window: i32,
        y: RowsArg as "Rows<Y>",
    }
}

fn supports_indexer(query: &Query) -> Support {
    require(
        query.node.expect(ops::INDEXER)?.top_k <= 4096,
        "more than 4,096 candidates don't fit shared memory",
    )
}

fn supports_attention(query: &Query) -> Support {
    let layout = query.node.expect(ops::SPARSE_ATTENTION)?.attention.cache.layout;
    require(
        layout.key_dim.max(layout.value_dim()) <= 1024,
        "a head of more than 1,024 values doesn't fit a warp",
    )
}

fn pool_groups(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let pool = call.node.expect(ops::POOL_GROUPS)?;
    let [values, gates] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = KernelSource::new(kernel_file!("pool_groups.cu"), "pool_groups")
        .define("V", values.dtype)
        .define("G", gates.dtype)
        .define("GATED", call.inputs.len() > 1)
        .define("OVERLAPS", pool.overlaps)
        .define("THREADS", THREADS);
    let args = PoolGroupsArgs {
        rows: Address::NULL,
        values: values.arg(),
        gates: gates.arg(),
        gate_bias: builder.vector(pool.gate_bias)?,
        states: builder.recurrent(pool.state)?,
        period: pool.period as i32,
        y: y.arg(),
    };
    Ok(Box::new(move |step, out| {
        let launch = kernel.launch([step.shape.rows, y.width.div_ceil(THREADS), 1], THREADS);
        out.push(launch.inlinable().args(PoolGroupsArgs { rows: step.rows, ..args }));
    }))
}

fn indexer(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::INDEXER)?;
    let [q, weights] = builder.tensors(&call.inputs);
    let [chosen] = builder.tensors(&call.outputs);
    let kernel = with_cache(KernelSource::new(kernel_file!("indexer.cu"), "indexer"), builder, op.cache)
        .define("Q", q.dtype)
        .define("W", weights.dtype)
        .define("TOP_K", op.top_k)
        .define("THREADS", THREADS);
    let args = IndexerArgs {
        rows: Address::NULL,
        q: q.arg(),
        weights: weights.arg(),
        cache: CacheArg::new(builder, op.cache)?,
        period: op.period as i32,
        chosen: chosen.arg(),
    };
    Ok(Box::new(move |step, out| {
        out.push(
            kernel.launch([step.shape.rows, 1, 1], THREADS).args(IndexerArgs { rows: step.rows, ..args }),
        );
    }))
}

fn sparse_attention(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::SPARSE_ATTENTION)?;
    let cache = op.attention.cache;
    let [q, chosen] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let window = if let GroupKeys::Pooled { window } = op.keys { window } else { 0 };
    let kernel = KernelSource::new(kernel_file!("sparse_attention.cu"), "sparse_attention");
    let kernel = with_cache(kernel, builder, cache)
        .define("Q", q.dtype)
        .define("Y", y.dtype)
        .define("POOLED", op.keys != GroupKeys::Tokens)
        .define("WARPS", THREADS / WARP_SIZE);
    let args = SparseAttentionArgs {
        rows: Address::NULL,
        q: q.arg(),
        chosen: chosen.arg(),
        cache: CacheArg::new(builder, cache)?,
        scoring: ScoringArg::new(builder, &op.attention)?,
        period: op.period as i32,
        window: window as i32,
        y: y.arg(),
    };
    Ok(Box::new(move |step, out| {
        let launch = kernel.launch([step.shape.rows, q.width / cache.layout.key_dim, 1], THREADS);
        out.push(launch.args(SparseAttentionArgs { rows: step.rows, ..args }));
    }))
}
