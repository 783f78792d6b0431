//! Attention on the tensor cores, and the rule that folds the ops before it into it.

use anyhow::Result;
use celer_core::ops::{self, Attention, RmsNorm, Rope};
use celer_core::{
    Call, DType, FusionRule, Node, Op, Provider, Query, Rewrite, Site, Storage, Support, Value, Values,
    inventory, require,
};
use celer_gpu_kernels::{
    Address, Build, Builder, CacheArg, Launcher, NormArg, QUERY_RUN, RopeAppend, RopeArg, RopeParts, RowsArg,
    SHORT_SPAN, ScoringArg, Tensor, kernel_file, kernel_struct,
};

use crate::KERNEL_SET;
use crate::megakernel::Phase;

kernel_struct! {
    struct PrefillAttentionArgs {
        rows: Address as "const Row*",
        runs: Address as "const RowRun*",
        q: RowsArg as "Rows<bf16>",
        cache: CacheArg as "KvCache",
        scoring: ScoringArg,
        y: RowsArg as "Rows<bf16>",
    }

    struct DecodeAttentionArgs {
        rows: Address as "const Row*",
        short_rows: Address as "const u32*",
        row_count: i32,
        max_splits: i32,
        rope: RopeArg,
        q: RowsArg as "Rows<Q>",
        q_norm: NormArg,
        k: RowsArg as "Rows<K>",
        k_norm: NormArg,
        v: RowsArg as "Rows<V>",
        cache: CacheArg as "KvCache",
        scoring: ScoringArg,
        published: Address as "PublishedState*",
        y: RowsArg as "Rows<bf16>",
    }
}

/// `[q, k, v]`: normalises and turns the heads of `q` and `k`, caches `k` and `v`, and attends.
const ROPE_ATTENTION: Op<RopeAttention> = Op {
    name: "rope_attention",
    shapes: |op, shapes| {
        (ops::KV_APPEND.shapes)(&op.attention.cache, shapes.get(1..).unwrap_or_default())?;
        (ops::ATTENTION.shapes)(&op.attention, &shapes[..1])
    },
};

#[derive(Clone, Debug)]
struct RopeAttention {
    /// Of the queries and of the keys: both or neither.
    norms: [Option<RmsNorm>; 2],
    rope: Option<Rope>,
    attention: Attention,
}

impl RopeAttention {
    fn of(node: &Node) -> Result<Self> {
        match node.attrs(ops::ATTENTION) {
            Some(&attention) => Ok(Self { norms: [None; 2], rope: None, attention }),
            None => node.expect(ROPE_ATTENTION).cloned(),
        }
    }
}

const fn provider(op: &'static str) -> Provider {
    Provider { set: KERNEL_SET, op, name: "cuda-flash", priority: 10, supports, build: &(build as Build) }
}

inventory::submit!(provider(ops::ATTENTION.name));
inventory::submit!(provider(ROPE_ATTENTION.name));
inventory::submit!(FusionRule { name: ROPE_ATTENTION.name, priority: 15, switch: None, propose });

fn supports(query: &Query) -> Support {
    let attention = RopeAttention::of(query.node)?.attention;
    let layout = attention.cache.layout;
    let heads = query.module.shape(query.node.inputs[0]).width / layout.key_dim;
    require(layout.values == Values::Own(layout.key_dim), "the values are not the keys' size")?;
    require(
        layout.key_dim.is_multiple_of(16) && layout.key_dim <= 256,
        "the head size is not 16, 32, ... 256",
    )?;
    require(heads <= 16 * layout.heads, "more than 16 query heads share a key head")?;
    require(attention.scale > 0.0, "the scale is not positive")
}

/// An `attention`, the append just before it, and whatever turns and norms its queries and keys share.
fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let found = (|| {
        let attention = *site.node().attrs(ops::ATTENTION)?;
        let head_dim = attention.cache.layout.key_dim;
        let (append_at, append) = (0..site.position()).rev().find_map(|at| Some((at, site.node_at(at)?)))?;
        let (Some(&cache), &[k, v]) = (append.attrs(ops::KV_APPEND), &append.inputs[..]) else { return None };
        let (mut heads, mut absorbed) = ([site.node().inputs[0], k], vec![append_at]);
        let mut op = RopeAttention { norms: [None; 2], rope: None, attention };

        let producers = |[q, k]: [Value; 2]| Some([site.sole_producer(q)?, site.sole_producer(k)?]);
        if let Some(nodes) = producers(heads)
            && let [Some(q), Some(k)] = nodes.map(|(_, node)| node.attrs(ops::ROPE))
            && q == k
            && q.head_dim == head_dim
        {
            op.rope = Some(q.clone());
            heads = nodes.map(|(_, node)| node.inputs[0]);
            absorbed.extend(nodes.map(|(at, _)| at));
        }
        if let Some(nodes) = producers(heads)
            && let [Some(q), Some(k)] = nodes.map(|(_, node)| node.attrs(ops::RMS_NORM))
            && [q.gain.rows, k.gain.rows] == [head_dim; 2]
        {
            op.norms = [Some(*q), Some(*k)];
            heads = nodes.map(|(_, node)| node.inputs[0]);
            absorbed.extend(nodes.map(|(at, _)| at));
        }
        (cache == attention.cache).then_some(([heads[0], heads[1], v], op, absorbed))
    })();
    let Some((inputs, op, absorbed)) = found else { return Ok(None) };
    let outputs = site.node().outputs.clone();
    let fused = site.replacement(ROPE_ATTENTION, &inputs, op, &outputs)?;
    Ok(site.rewrite(vec![fused], absorbed))
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let RopeAttention { norms, rope, attention } = RopeAttention::of(&call.node)?;
    let ([q, k, v], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let (dim, kv_heads) = (attention.cache.layout.key_dim, attention.cache.layout.heads);
    let (heads, append) = (q.width / dim, call.inputs.len() > 1);
    let [q_norm, k_norm] = norms;
    let appended = append.then_some(attention.cache);
    let parts = RopeParts { head_dim: dim, q, k, v, q_norm, k_norm, rope: rope.as_ref(), cache: appended };
    let prepare = RopeAppend::new(builder, parts)?;
    let (cache, scoring) = (CacheArg::new(builder, attention.cache)?, ScoringArg::new(builder, &attention)?);
    let storage = builder.storage(attention.cache);
    let element_bytes = if storage == Storage::Int8 { 1 } else { 2 };
    // Bytes of one head in shared memory, as kv_tile.cuh pads it.
    let (query_bytes, cached_bytes) = (2 * dim + 16, element_bytes * dim + 16);

    // As much as the registers hold. Widening int8 takes some of them.
    let (tiles, keys) = if dim > 128 { (1, 32) } else { (2, 32 * element_bytes) };
    let long = (prepare.kernel.sibling(kernel_file!("prefill_attention.cu"), "prefill_attention"))
        .define("KV", storage)
        .define("BLOCK_QUERIES", QUERY_RUN)
        .define("WARP_Q_TILES", tiles)
        .define("KV_TILE_KEYS", keys);
    let reads_in_place = !append && q.dtype == DType::Bf16 && q.is_aligned();

    let warps = if dim > 128 { 4 } else { 8 };
    let pairs = rope.map_or(0, |rope| rope.frequencies.len());
    // The size of `SharedMemory` in decode_attention.cu, which checks it.
    let short_shared = warps * 64 / element_bytes * cached_bytes
        + heads / kv_heads * query_bytes
        + SHORT_SPAN * (pairs + 1) * 8
        + 64;
    let short = (prepare.kernel.sibling(kernel_file!("decode_attention.cu"), "decode_attention"))
        .define("KV", storage)
        .define("MAX_SPAN_ROWS", SHORT_SPAN)
        .define("SHARED_BYTES", short_shared)
        .define("GQA_GROUP", heads / kv_heads)
        .define("WARPS", warps)
        .define("APPEND", append)
        .define("HEAD_NORM", norms[0].is_some());
    // Few rows are split alike however many they are, so that they give the same bytes.
    let processors = builder.hardware().processors;
    let most_splits = (processors / kv_heads).clamp(1, 64);
    let splits = move |rows: usize| {
        if rows <= SHORT_SPAN {
            most_splits
        } else {
            (2 * processors / (rows * kv_heads)).clamp(1, most_splits)
        }
    };
    let most_rows = builder.plan.limits.rows;
    let split_blocks = (1..=most_rows).filter(|&rows| splits(rows) > 1).map(|rows| rows * splits(rows)).max();
    let mailboxes = builder.shared_zeroed("mailboxes", split_blocks.unwrap_or(0) * q.width * 8)?;
    builder.need_workspace(most_rows * q.width * 2);

    Ok(Box::new(move |step, out| {
        if step.shape.runs > 0 {
            let turned =
                if reads_in_place { q } else { Tensor::packed(step.workspace, q.width, DType::Bf16) };
            out.extend((!reads_in_place).then(|| prepare.launch(step, turned)));
            let launch = long.launch([heads, step.shape.runs, 1], 2 * QUERY_RUN / tiles);
            let launch = launch.shared(QUERY_RUN * query_bytes + 2 * keys * cached_bytes);
            out.push(launch.args(PrefillAttentionArgs {
                rows: step.rows,
                runs: step.runs,
                q: turned.arg(),
                cache,
                scoring,
                y: y.arg(),
            }));
        }
        if let rows @ 1.. = step.shape.short_rows {
            let short_rows = if step.shape.runs == 0 { Address::NULL } else { step.short_rows };
            let blocks = kv_heads * splits(rows) * rows;
            let launch = short.launch([blocks, 1, 1], 32 * warps).shared(short_shared);
            out.push(launch.attach(Phase::Prefetching).args(DecodeAttentionArgs {
                rows: step.rows,
                short_rows,
                row_count: rows as i32,
                max_splits: splits(rows) as i32,
                rope: prepare.rope,
                q: q.arg(),
                q_norm: prepare.q_norm,
                k: prepare.k.arg(),
                k_norm: prepare.k_norm,
                v: prepare.v.arg(),
                cache,
                scoring,
                published: mailboxes,
                y: y.arg(),
            }));
        }
    }))
}
