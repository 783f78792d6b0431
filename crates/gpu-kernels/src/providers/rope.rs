//! RoPE and the append to the KV cache, apart and together.

use anyhow::Result;
use celer_core::ops::{self, PositionScale, RmsNorm, Rope};
use celer_core::{Call, PagedId, Query, Rows, Storage, Support, require};

use crate::launch::{MAX_THREADS, block_threads};
use crate::provider::NAME;
use crate::{
    Address, Builder, CacheArg, DeviceStep, KernelSource, Launch, Launcher, NormArg, PositionScaleArg,
    RopeArg, RowsArg, Tensor, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::ROPE, NAME, rope, 0, supports_rope);
provide!(ops::KV_APPEND, NAME, kv_append);
provide!(ops::FUSED_ROPE_QK_APPEND, NAME, fused_rope_qk_append);

kernel_struct! {
    struct RopeAppendArgs {
        rows: Address as "const Row*",
        rope: RopeArg,
        q: RowsArg as "Rows<Q>",
        q_norm: NormArg,
        q_scale: PositionScaleArg,
        rotated_q: RowsArg as "Rows<Y>",
        k: RowsArg as "Rows<K>",
        k_norm: NormArg,
        v: RowsArg as "Rows<V>",
        v_norm: NormArg,
        /// It has no heads if nothing is appended.
        cache: CacheArg as "KvCache",
    }
}

fn supports_rope(query: &Query) -> Support {
    let rows = query.module.shape(query.node.inputs[0]).rows;
    require(rows == Rows::Tokens, "selected rows have no positions")
}

fn rope(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let rope = call.node.expect(ops::ROPE)?;
    let [q] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let parts = RopeParts { q, rope: Some(rope), ..RopeParts::none(rope.head_dim) };
    Ok(RopeAppend::new(builder, parts)?.into_launcher(y))
}

fn kv_append(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let cache = *call.node.expect(ops::KV_APPEND)?;
    let [k, v] = builder.tensors(&call.inputs);
    let parts = RopeParts { k, v, cache: Some(cache), ..RopeParts::none(cache.layout.key_dim) };
    Ok(RopeAppend::new(builder, parts)?.into_launcher(Tensor::NONE))
}

fn fused_rope_qk_append(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::FUSED_ROPE_QK_APPEND)?;
    let [q, k, v] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let parts = RopeParts {
        q,
        k,
        v,
        rope: Some(&op.rope),
        cache: Some(op.cache),
        ..RopeParts::none(op.rope.head_dim)
    };
    Ok(RopeAppend::new(builder, parts)?.into_launcher(y))
}

/// What rope.cu is to do: each head is normalised, `q` is scaled, `q` and `k` are rotated, and `k` and `v` are
/// cached. Any of those parts may be absent.
pub struct RopeParts<'a> {
    pub head_dim: usize,
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub q_norm: Option<RmsNorm>,
    pub k_norm: Option<RmsNorm>,
    pub v_norm: Option<RmsNorm>,
    pub q_scale: Option<PositionScale>,
    pub rope: Option<&'a Rope>,
    pub cache: Option<PagedId>,
}

impl RopeParts<'_> {
    /// With every part absent.
    pub fn none(head_dim: usize) -> Self {
        Self {
            head_dim,
            q: Tensor::NONE,
            k: Tensor::NONE,
            v: Tensor::NONE,
            q_norm: None,
            k_norm: None,
            v_norm: None,
            q_scale: None,
            rope: None,
            cache: None,
        }
    }
}

/// Some [`RopeParts`] in device memory, ready to launch.
pub struct RopeAppend {
    /// Its macros suit any kernel that includes rope.cuh.
    pub kernel: KernelSource,
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub q_norm: NormArg,
    pub k_norm: NormArg,
    pub v_norm: NormArg,
    pub q_scale: PositionScaleArg,
    pub rope: RopeArg,
    cache: CacheArg,
    threads: usize,
}

impl RopeAppend {
    pub fn new(builder: &mut Builder, parts: RopeParts) -> Result<Self> {
        let RopeParts { head_dim, q, k, v, q_norm, k_norm, v_norm, q_scale, rope, cache } = parts;
        let frequencies = rope.map(Rope::table).unwrap_or_default();
        let (storage, cache_arg) = match cache {
            Some(cache) => (builder.storage(cache), CacheArg::new(builder, cache)?),
            None => (Storage::Float(builder.abilities().cache), CacheArg::default()),
        };
        let kernel = KernelSource::new(kernel_file!("rope.cu"), "rope_append")
            .define("KEY_DIM", head_dim)
            .define("OWN_VALUE_DIM", cache.map_or(0, |cache| cache.layout.head_width() - head_dim))
            .define("SHARED_DIM", cache.map_or(0, |cache| cache.layout.shared_dim()))
            .define("ROPE_START", rope.map_or(0, |rope| rope.start))
            .define("ROPE_PAIRS", rope.map_or(0, |rope| rope.frequencies.len()))
            .define("ROPE_HAS_AXES", rope.is_some_and(|rope| rope.axes.is_some()))
            .define("ROPE_INTERLEAVED", rope.is_some_and(|rope| rope.interleaved))
            .define("SCALE_QUERIES", q_scale.is_some())
            .define("VALUE_NORM", v_norm.is_some())
            .define("Q", q.dtype)
            .define("K", k.dtype)
            .define("V", v.dtype)
            .define("Y", builder.abilities().activation)
            .define("CACHE", storage);
        let heads = (q.width + k.width) / head_dim;
        Ok(Self {
            kernel,
            q,
            k,
            v,
            q_norm: builder.norm(q_norm)?,
            k_norm: builder.norm(k_norm)?,
            v_norm: builder.norm(v_norm)?,
            q_scale: PositionScaleArg::new(q_scale),
            rope: RopeArg {
                frequencies: builder.floats(&frequencies)?,
                magnitude: rope.map_or(1.0, |rope| rope.magnitude),
                shift: rope.map_or(0, |rope| rope.shift),
            },
            cache: cache_arg,
            threads: block_threads(heads * WARP_SIZE),
        })
    }

    /// Does every row of the step, and stores the queries in `rotated_q`.
    pub fn launch(&self, step: &DeviceStep, rotated_q: Tensor) -> Launch {
        let args = RopeAppendArgs {
            rows: step.rows,
            rope: self.rope,
            q: self.q.arg(),
            q_norm: self.q_norm,
            q_scale: self.q_scale,
            rotated_q: rotated_q.arg(),
            k: self.k.arg(),
            k_norm: self.k_norm,
            v: self.v.arg(),
            v_norm: self.v_norm,
            cache: self.cache,
        };
        let kernel = self.kernel.clone().define("MAX_THREADS", MAX_THREADS);
        kernel.launch([step.shape.rows, 1, 1], self.threads).inlinable().args(args)
    }

    fn into_launcher(self, rotated_q: Tensor) -> Launcher {
        Box::new(move |step, out| out.push(self.launch(step, rotated_q)))
    }
}
