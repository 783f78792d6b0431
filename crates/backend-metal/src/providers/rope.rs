//! RoPE and the append to the KV cache, apart or fused. The same kernel serves all three ops.

use anyhow::Result;
use celer_core::ops::{self, Rope};
use celer_core::{Call, DType, Paged, Query, Rows, Storage, Support, Values, View, require};

use super::{MIN_THREADS, PORTABLE, THREADS};
use crate::buffer::{SCRATCH, SlicedBuffer};
use crate::kv_cache::CacheLayout;
use crate::shader::{Access, Element};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::ROPE, PORTABLE, rope, 0, has_positions);
provide!(ops::KV_APPEND, PORTABLE, kv_append);
provide!(ops::FUSED_ROPE_QK_APPEND, PORTABLE, fused_rope_qk_append);

fn has_positions(query: &Query) -> Support {
    require(query.module.shape(query.node.inputs[0]).rows == Rows::Tokens, "selected rows have no positions")
}

fn rope(builder: &mut Builder, call: &Call) -> Result<()> {
    let rope = call.node.expect(ops::ROPE)?;
    // With no keys or values the kernel never touches its cache, so any buffer can stand in for one.
    let key_dim = rope.head_dim;
    let paged = Paged { heads: 0, key_dim, values: Values::Own(key_dim), window: None };
    let op = RopeAppend {
        q: call.inputs.first(),
        k: None,
        v: None,
        y: call.outputs.first(),
        rope: Some(rope),
        layout: CacheLayout { paged, storage: Storage::Float(builder.abilities.cache), pool: 0 },
        blocks: SlicedBuffer { slices: vec![SCRATCH], units_per_slice: 1, unit_bytes: 0 },
    };
    op.dispatch(builder)
}

fn kv_append(builder: &mut Builder, call: &Call) -> Result<()> {
    let cache = *call.node.expect(ops::KV_APPEND)?;
    let op = RopeAppend {
        q: None,
        k: call.inputs.first(),
        v: call.inputs.get(1),
        y: None,
        rope: None,
        layout: builder.cache_layout(cache),
        blocks: builder.cache_blocks(cache)?.clone(),
    };
    op.dispatch(builder)
}

fn fused_rope_qk_append(builder: &mut Builder, call: &Call) -> Result<()> {
    let fused = call.node.expect(ops::FUSED_ROPE_QK_APPEND)?;
    let op = RopeAppend {
        q: call.inputs.first(),
        k: call.inputs.get(1),
        v: call.inputs.get(2),
        y: call.outputs.first(),
        rope: Some(&fused.rope),
        layout: builder.cache_layout(fused.cache),
        blocks: builder.cache_blocks(fused.cache)?.clone(),
    };
    op.dispatch(builder)
}

/// Rotates `q` into `y`, rotates `k` into the cache and copies `v` there. Whatever is absent is skipped.
struct RopeAppend<'a> {
    q: Option<&'a View>,
    k: Option<&'a View>,
    v: Option<&'a View>,
    y: Option<&'a View>,
    rope: Option<&'a Rope>,
    layout: CacheLayout,
    blocks: SlicedBuffer,
}

impl RopeAppend<'_> {
    fn dispatch(&self, builder: &mut Builder) -> Result<()> {
        match self.layout.storage {
            Storage::Float(dtype) => self.dispatch_float(builder, dtype),
            Storage::Int8 => self.dispatch_int8(builder),
        }
    }

    fn dispatch_float(&self, builder: &mut Builder, dtype: DType) -> Result<()> {
        let shader = self
            .bind(builder, Shader::new(kernels::ROPE_APPEND, THREADS))
            .alias("CacheElement", dtype)
            .define("CACHE_MAX", if dtype == DType::F16 { "65504.0" } else { "3.4e38" })
            .sliced("cache", &self.blocks, Element::Scalar(dtype), Access::ReadWrite);
        let workgroups_per_row = (width(self.q) + width(self.k) + width(self.v)).div_ceil(THREADS);
        builder.dispatch(shader, move |step| [step.rows, workgroups_per_row, 1])
    }

    fn dispatch_int8(&self, builder: &mut Builder) -> Result<()> {
        let shader = self.bind(builder, Shader::new(kernels::ROPE_APPEND_INT8, MIN_THREADS));
        let shader = shader.sliced("cache", &self.blocks, Element::Scalar(DType::U32), Access::ReadWrite);
        let workgroups_per_row = self.layout.paged.heads + width(self.q).div_ceil(MIN_THREADS);
        builder.dispatch(shader, move |step| [step.rows, workgroups_per_row, 1])
    }

    /// Gives a kernel its inputs and output, and what rope.wgsl needs.
    fn bind(&self, builder: &mut Builder, shader: Shader) -> Shader {
        let rope = self.rope;
        let frequencies = rope.map(|rope| builder.table(&rope.table()));
        self.layout
            .declare(shader)
            .define("INTERLEAVED", rope.is_some_and(|rope| rope.interleaved))
            .define("HAS_AXES", rope.is_some_and(|rope| rope.axes.is_some()))
            .u32_arg("rope_start", rope.map_or(0, |rope| rope.start))
            .u32_arg("pairs", rope.map_or(0, |rope| rope.frequencies.len()))
            .f32_arg("shift", rope.map_or(0.0, |rope| rope.shift as f32))
            .f32_arg("magnitude", rope.map_or(1.0, |rope| rope.magnitude))
            .table("frequencies", frequencies)
            .value("q", self.q)
            .value("k", self.k)
            .value("v", self.v)
            .value("y", self.y)
    }
}

fn width(view: Option<&View>) -> usize {
    view.map_or(0, |view| view.width)
}
