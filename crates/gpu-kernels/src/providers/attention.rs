//! Attention for any head size.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use celer_core::ops::{self, Attention};
use celer_core::{Call, PagedId};

use super::provide;
use crate::{Address, Builder, Kernel, Launcher, kernel_file};

provide!(ops::ATTENTION, |builder, call| portable_attention(builder, call, false));

/// `Cache` of step.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CacheArg(Address, [u32; 4]);

impl CacheArg {
    pub fn new(builder: &Builder, cache: PagedId) -> Result<Self> {
        let window = cache.layout.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        Ok(Self(builder.paged(cache)?, [cache.pool, cache.layout.heads, window, 0].map(|n| n as u32)))
    }
}

/// `Scoring` of step.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ScoringArg(Address, f32, f32);

impl ScoringArg {
    pub fn new(builder: &mut Builder, attention: &Attention) -> Result<Self> {
        Ok(Self(builder.vector(attention.sinks)?, attention.scale, attention.cap.unwrap_or(0.0)))
    }
}

/// With `short_only` it leaves the runs of long spans to a backend's own kernel.
pub fn portable_attention(builder: &mut Builder, call: &Call, short_only: bool) -> Result<Launcher> {
    let attention = call.node.expect(ops::ATTENTION)?;
    let layout = attention.cache.layout;
    let ([q], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let kernel = Kernel::new(kernel_file!("attention.cu"), "attention")
        .define("Q", q.dtype)
        .define("Y", y.dtype)
        .define("CACHE", builder.abilities().cache)
        .define("KEY_DIM", layout.key_dim)
        .define("VALUE_DIM", layout.value_dim())
        .define("OWN_VALUE_DIM", layout.head_width() - layout.key_dim);
    let (cache, scoring) = (CacheArg::new(builder, attention.cache)?, ScoringArg::new(builder, attention)?);
    Ok(Box::new(move |step, out| {
        let (rows, listed) = if short_only {
            (step.shape.short_rows, step.short_rows)
        } else {
            (step.shape.rows, Address::NULL)
        };
        let launch = kernel.launch([rows, q.width / layout.key_dim, 1], 256).arg(step.rows).arg(listed);
        out.extend((rows > 0).then(|| launch.arg(q).arg(cache).arg(scoring).arg(y)));
    }))
}
