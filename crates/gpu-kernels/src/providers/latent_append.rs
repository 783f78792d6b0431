//! The op and the rule that put together the heads of latent attention in one launch of latent_append.cu.

use anyhow::Result;
use celer_core::ops::{self, RmsNorm, Rope};
use celer_core::{Call, FusionRule, Kind, Op, PagedId, Rewrite, Site, Value, Values, inventory};

use crate::provider::NAME;
use crate::{
    Address, Builder, CacheArg, Launcher, NormArg, RopeAppend, RopeArg, RopeParts, RowsArg, WARP_SIZE,
    kernel_file, kernel_struct, provide,
};

provide!(LATENT_APPEND, NAME, build);
inventory::submit!(FusionRule { name: LATENT_APPEND.name, priority: 18, switch: None, propose });

/// `[q, q_rotary, k, k_rotary, positions]`: rotates the rotary parts, normalises `k`, and joins each head's two
/// parts. It caches the key, and gives the queries.
const LATENT_APPEND: Op<LatentAppend> = Op {
    name: LATENT_APPEND_NAME,
    shapes: |_, inputs| Ok(vec![inputs[0].with(inputs[0].width + inputs[1].width, Kind::Activation)]),
};

/// For the rules that look past it. Its first input is the queries' latent parts.
pub const LATENT_APPEND_NAME: &str = "latent_append";

const WARPS: usize = 8;

#[derive(Clone, Debug)]
struct LatentAppend {
    k_norm: RmsNorm,
    /// That of a rotary part alone.
    rope: Rope,
    cache: PagedId,
}

kernel_struct! {
    struct LatentAppendArgs {
        rows: Address as "const Row*",
        rope: RopeArg,
        q: RowsArg as "Rows<Q>",
        q_rotary: RowsArg as "Rows<Q_ROTARY>",
        k: RowsArg as "Rows<K>",
        k_rotary: RowsArg as "Rows<K_ROTARY>",
        k_norm: NormArg,
        cache: CacheArg as "KvCache",
        queries: RowsArg as "Rows<Y>",
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(LATENT_APPEND)?;
    let [q, q_rotary, k, k_rotary, _] = builder.tensors(&call.inputs);
    let [queries] = builder.tensors(&call.outputs);
    let head_dim = op.cache.layout.key_dim;
    let rope = Rope { head_dim, start: k.width + op.rope.start, ..op.rope.clone() };
    let (k_norm, cache) = (Some(op.k_norm), Some(op.cache));
    let parts = RopeParts { q, k, k_norm, rope: Some(&rope), cache, ..RopeParts::none(head_dim) };
    let heads = RopeAppend::new(builder, parts)?;
    let kernel = heads
        .kernel
        .sibling(kernel_file!("latent_append.cu"), "latent_append")
        .define("Q_ROTARY", q_rotary.dtype)
        .define("K_ROTARY", k_rotary.dtype)
        .define("WARPS", WARPS);
    let args = LatentAppendArgs {
        rows: Address::NULL,
        rope: heads.rope,
        q: q.arg(),
        q_rotary: q_rotary.arg(),
        k: k.arg(),
        k_rotary: k_rotary.arg(),
        k_norm: heads.k_norm,
        cache: CacheArg::new(builder, op.cache)?,
        queries: queries.arg(),
    };
    let blocks_per_row = (queries.width / head_dim + 1).div_ceil(WARPS);
    Ok(Box::new(move |step, out| {
        let launch = kernel.launch([step.shape.rows, blocks_per_row, 1], WARPS * WARP_SIZE);
        out.push(launch.inlinable().args(LatentAppendArgs { rows: step.rows, ..args }));
    }))
}

/// Heads that are each a latent and then a rotated part.
struct JoinedHeads {
    latent: Value,
    /// The other part before its rotation.
    rotary: Value,
    positions: Value,
    rope: Rope,
    /// Where the RoPE and the concatenation are.
    absorbed: [usize; 2],
}

impl JoinedHeads {
    fn giving(site: &Site, value: Value, latent_dim: usize) -> Option<Self> {
        let (concat_position, concat) = site.sole_producer(value)?;
        let heads = *concat.attrs(ops::CONCAT)?;
        let (rope_position, rotation) = site.sole_producer(concat.inputs[1])?;
        let rope = rotation.attrs(ops::ROPE)?.clone();
        let (latent, rotary, positions) = (concat.inputs[0], rotation.inputs[0], rotation.inputs[1]);
        let widths = [latent, rotary].map(|part| site.module.shape(part).width);
        let is_ready = concat_position < site.position();
        (is_ready && widths == [heads * latent_dim, heads * rope.head_dim]).then_some(Self {
            latent,
            rotary,
            positions,
            rope,
            absorbed: [rope_position, concat_position],
        })
    }
}

/// What the rule finds around an append to a latent cache.
struct Found {
    op: LatentAppend,
    inputs: [Value; 5],
    queries: Value,
    absorbed: Vec<usize>,
}

impl Found {
    fn at_append(site: &Site) -> Option<Self> {
        let cache = *site.node().attrs(ops::KV_APPEND)?;
        let Values::KeyPrefix(latent_dim) = cache.layout.values else { return None };
        let key = JoinedHeads::giving(site, site.node().inputs[0], latent_dim)?;
        let (norm_position, norm) = site.sole_producer(key.latent)?;
        let k_norm = *norm.attrs(ops::RMS_NORM).filter(|norm| norm.gain.rows == latent_dim)?;

        // The attention follows the append.
        let queries = *site.node_at(site.position() + 1)?.inputs.first()?;
        let query = JoinedHeads::giving(site, queries, latent_dim)?;
        (cache.layout.heads == 1 && query.rope == key.rope).then(|| Self {
            op: LatentAppend { k_norm, rope: key.rope, cache },
            inputs: [query.latent, query.rotary, norm.inputs[0], key.rotary, key.positions],
            queries,
            absorbed: [&query.absorbed[..], &key.absorbed, &[norm_position]].concat(),
        })
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(found) = Found::at_append(site) else { return Ok(None) };
    let fused = site.replacement(LATENT_APPEND, &found.inputs, found.op, &[found.queries])?;
    Ok(site.rewrite(vec![fused], found.absorbed))
}
