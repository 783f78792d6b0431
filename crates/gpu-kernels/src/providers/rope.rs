//! Rotary positions and the cache append, apart and together.

use anyhow::Result;
use celer_core::ops::{self, RmsNorm, Rope};
use celer_core::{PagedId, Rows, Storage, require};

use super::provide;
use crate::{
    Builder, CacheArg, DeviceStep, KernelSource, Launch, Launcher, NormArg, RopeArg, Tensor, kernel_file,
};

provide!(
    ops::ROPE,
    |builder, call| {
        let (rope, [q], [y]) =
            (call.node.expect(ops::ROPE)?, builder.tensors(&call.inputs), builder.tensors(&call.outputs));
        let inputs = [q, Tensor::NONE, Tensor::NONE];
        Ok(RopeAppend::new(builder, inputs, rope.head_dim, Some(rope), [None; 2], None)?.into_launcher(y))
    },
    |query| require(
        query.graph.shape(query.node.inputs[0]).rows == Rows::Tokens,
        "selected rows have no positions"
    )
);

provide!(ops::KV_APPEND, |builder, call| {
    let (&cache, [k, v]) = (call.node.expect(ops::KV_APPEND)?, builder.tensors(&call.inputs));
    let append =
        RopeAppend::new(builder, [Tensor::NONE, k, v], cache.layout.key_dim, None, [None; 2], Some(cache))?;
    Ok(append.into_launcher(Tensor::NONE))
});

provide!(ops::FUSED_ROPE_QK_APPEND, |builder, call| {
    let op = call.node.expect(ops::FUSED_ROPE_QK_APPEND)?;
    let (inputs, [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    Ok(RopeAppend::new(builder, inputs, op.rope.head_dim, Some(&op.rope), [None; 2], Some(op.cache))?
        .into_launcher(y))
});

/// What rope.cu works on: each head of `q` and `k` is normalised and turned, and `k` and `v` are cached.
/// Any of those parts may be absent.
pub struct RopeAppend {
    /// Its macros suit any kernel that includes rope.cuh.
    pub kernel: KernelSource,
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub q_norm: NormArg,
    pub k_norm: NormArg,
    pub rope: RopeArg,
    cache: CacheArg,
    threads: usize,
}

impl RopeAppend {
    pub fn new(
        builder: &mut Builder,
        [q, k, v]: [Tensor; 3],
        head_dim: usize,
        rope: Option<&Rope>,
        [q_norm, k_norm]: [Option<RmsNorm>; 2],
        cache: Option<PagedId>,
    ) -> Result<Self> {
        let tables =
            rope.map_or(Vec::new(), |rope| [rope.frequencies(false), rope.frequencies(true)].concat());
        let kernel = KernelSource::new(kernel_file!("rope.cu"), "rope_append")
            .define("KEY_DIM", head_dim)
            .define("OWN_VALUE_DIM", cache.map_or(0, |cache| cache.layout.head_width() - head_dim))
            .define("SHARED_DIM", cache.map_or(0, |cache| cache.layout.shared_dim()))
            .define("ROPE_START", rope.map_or(0, |rope| rope.start))
            .define("ROPE_PAIRS", tables.len() / 2)
            .define("ROPE_INTERLEAVED", rope.is_some_and(|rope| rope.interleaved))
            .define("Q", q.dtype)
            .define("K", k.dtype)
            .define("V", v.dtype)
            .define("Y", builder.abilities().activation)
            .define(
                "CACHE",
                cache.map_or(Storage::Float(builder.abilities().cache), |id| builder.storage(id)),
            );
        Ok(Self {
            kernel,
            q,
            k,
            v,
            q_norm: NormArg::new(builder, q_norm)?,
            k_norm: NormArg::new(builder, k_norm)?,
            rope: RopeArg {
                frequencies: builder.floats(&tables)?,
                magnitude: rope.map_or(1.0, |rope| rope.magnitude),
            },
            cache: cache.map_or(Ok(CacheArg::default()), |cache| CacheArg::new(builder, cache))?,
            threads: (32 * (q.width + k.width) / head_dim).next_multiple_of(64).min(256),
        })
    }

    /// Does every row of the step, with the turned queries going to `turned`.
    pub fn launch(&self, step: &DeviceStep, turned: Tensor) -> Launch {
        let launch = self
            .kernel
            .launch([step.shape.rows, 1, 1], self.threads)
            .inlinable()
            .arg(step.rows)
            .arg(self.rope);
        launch
            .arg(self.q)
            .arg(self.q_norm)
            .arg(turned)
            .arg(self.k)
            .arg(self.k_norm)
            .arg(self.v)
            .arg(self.cache)
    }

    fn into_launcher(self, turned: Tensor) -> Launcher {
        Box::new(move |step, out| out.push(self.launch(step, turned)))
    }
}
