//! Attention. Short spans split their keys among workgroups, and long spans have enough rows to fill the GPU.

use anyhow::{Context, Result};
use celer_core::ops::{self, Attention};
use celer_core::{BLOCK_TOKENS, Call, DType, Paged, Query, Storage, Support, require};
use celer_gpu_runtime::{QUERY_RUN, SHORT_SPAN};

use super::{COOPERATIVE, COOPERATIVE_PRIORITY, MIN_THREADS, PORTABLE, THREADS, has_cooperative_matrices};
use crate::buffer::WORD_BYTES;
use crate::shader::{Access, Element};
use crate::{Builder, Shader, Source, kernels, provide};

provide!(ops::ATTENTION, PORTABLE, portable, 0, supports_portable);
provide!(ops::ATTENTION, COOPERATIVE, cooperative, COOPERATIVE_PRIORITY, supports_cooperative);

/// In attention.wgsl, the query heads that a workgroup takes, and the lanes that share a key.
const WORKGROUP_HEADS: usize = 4;
const KEY_LANES: usize = 4;
/// The keys that a workgroup takes at once there.
const CHUNK_KEYS: usize = THREADS / KEY_LANES;

const MAX_SPLITS: usize = 16;
/// The partial sums that one row may have. Many or wide heads fill the GPU with fewer splits.
const MAX_ROW_PARTIALS: usize = 1 << 17;
/// The workspace for the splits' partial results.
const PARTIALS: &str = "partials";

/// The subgroups in a workgroup of coop_attention.wgsl, each of which takes a subtile of the queries.
const SUBTILES: usize = 4;
/// There, a head's sizes are multiples of the largest fragment, and its queries must fit in registers.
const DIM_STEP: usize = 16;
const MAX_COOPERATIVE_DIM: usize = 576;
const MAX_SLICE: usize = 256;

fn supports_portable(query: &Query) -> Support {
    let paged = query.node.expect(ops::ATTENTION)?.cache.layout;
    let widest = paged.key_dim.max(paged.value_dim());
    require(widest <= 1024, "heads wider than 1,024 don't fit workgroup memory")
}

fn supports_cooperative(query: &Query) -> Support {
    has_cooperative_matrices(query)?;
    let paged = query.node.expect(ops::ATTENTION)?.cache.layout;
    let fits = |dim: usize| dim.is_multiple_of(DIM_STEP) && dim <= MAX_COOPERATIVE_DIM;
    require(fits(paged.key_dim) && fits(paged.value_dim()), "a head must be a multiple of 16 wide, up to 576")
}

/// The widest slices that fit workgroup memory and divide `dim` evenly.
fn slice_of(dim: usize) -> usize {
    (DIM_STEP..MAX_SLICE + 1).step_by(DIM_STEP).rfind(|&slice| dim.is_multiple_of(slice)).unwrap_or(DIM_STEP)
}

fn portable(builder: &mut Builder, call: &Call) -> Result<()> {
    let attention = AttentionCall::new(call)?;
    attention.add_short_spans(builder)?;
    attention.add_long_spans(builder)
}

fn cooperative(builder: &mut Builder, call: &Call) -> Result<()> {
    let attention = AttentionCall::new(call)?;
    attention.add_short_spans(builder)?;
    attention.add_long_spans_cooperatively(builder)
}

struct AttentionCall<'a> {
    call: &'a Call,
    op: Attention,
    paged: Paged,
    query_heads: usize,
}

impl<'a> AttentionCall<'a> {
    fn new(call: &'a Call) -> Result<Self> {
        let op = *call.node.expect(ops::ATTENTION)?;
        let paged = op.cache.layout;
        Ok(Self { call, op, paged, query_heads: call.inputs[0].width / paged.key_dim })
    }

    fn add_short_spans(&self, builder: &mut Builder) -> Result<()> {
        let heads = self.query_heads;
        let value_dim = self.paged.value_dim();
        let splits = (MAX_ROW_PARTIALS / (heads * value_dim)).clamp(1, MAX_SPLITS);
        let limits = &builder.plan.limits;
        let max_rows = limits.rows.min(limits.spans * SHORT_SPAN);
        // A partial result is its sums, its greatest score and its total weight.
        let partial_bytes = WORD_BYTES * (value_dim + 2);
        let partials = builder.workspace(PARTIALS, max_rows * heads * splits * partial_bytes)?;

        let attend = self.row_shader(builder, splits)?.define("SHORT_SPANS", true);
        let head_sets = self.head_sets();
        builder.dispatch(attend, move |step| {
            let splits_used = splits.min(step.max_context.div_ceil(CHUNK_KEYS));
            [step.shape.short_rows, head_sets, splits_used]
        })?;

        let merge = self.shader(builder, kernels::ATTENTION_MERGE, MIN_THREADS, splits)?;
        let merge = merge.buffer("partials", "f32", partials);
        builder.dispatch(merge, move |step| [step.shape.short_rows, heads, value_dim.div_ceil(MIN_THREADS)])
    }

    fn add_long_spans(&self, builder: &mut Builder) -> Result<()> {
        let shader = self.row_shader(builder, 1)?.define("SHORT_SPANS", false);
        let head_sets = self.head_sets();
        builder.dispatch(shader, move |step| [step.rows.min(QUERY_RUN), head_sets, step.shape.runs])
    }

    fn add_long_spans_cooperatively(&self, builder: &mut Builder) -> Result<()> {
        let fragment_size = builder.hardware.fragment_size.context("the GPU has no cooperative matrices")?;
        let threads = SUBTILES * builder.hardware.expected_subgroup_size;
        let [key_slice, value_slice] = [self.paged.key_dim, self.paged.value_dim()].map(slice_of);
        let block_vecs = vec4s(BLOCK_TOKENS * key_slice.max(value_slice));
        let shader = self
            .shader(builder, kernels::COOP_ATTENTION, threads, 1)?
            .cooperative_matrices(fragment_size)
            .constant("SUBTILES", SUBTILES)
            .constant("KEY_SLICES", self.paged.key_dim / key_slice)
            .constant("KEY_SLICE", key_slice)
            .constant("VALUE_SLICE", value_slice)
            .constant("KEY_FRAGMENTS", key_slice / fragment_size)
            .constant("VALUE_FRAGMENTS", value_slice / fragment_size)
            .constant("BLOCK_FRAGMENTS", BLOCK_TOKENS / fragment_size)
            .constant("THREAD_STAGE_VECS", block_vecs.div_ceil(threads));
        let value_slices = self.query_heads * self.paged.value_dim() / value_slice;
        let workgroup_queries = SUBTILES * fragment_size;
        builder.dispatch(shader, move |step| {
            [step.rows.min(QUERY_RUN).div_ceil(workgroup_queries), value_slices, step.shape.runs]
        })
    }

    /// The workgroups that one row's heads take in attention.wgsl. None of them mixes two GQA groups.
    fn head_sets(&self) -> usize {
        let gqa_group_size = self.query_heads / self.paged.heads;
        self.paged.heads * gqa_group_size.div_ceil(WORKGROUP_HEADS)
    }

    /// attention.wgsl, with all that it needs except `SHORT_SPANS`.
    fn row_shader(&self, builder: &mut Builder, splits: usize) -> Result<Shader> {
        let value_slices = (THREADS / vec4s(self.paged.value_dim())).min(CHUNK_KEYS);
        Ok(self
            .shader(builder, kernels::ATTENTION, THREADS, splits)?
            .constant("LANE_KEY_VECS", vec4s(self.paged.key_dim).div_ceil(KEY_LANES))
            .constant("VALUE_SLICES", value_slices)
            .constant("SLICE_KEYS", CHUNK_KEYS.div_ceil(value_slices))
            .buffer("partials", "f32", builder.workspace(PARTIALS, 0)?))
    }

    /// A shader with what attention_common.wgsl needs.
    fn shader(&self, builder: &mut Builder, kernel: Source, threads: usize, splits: usize) -> Result<Shader> {
        Ok(with_cache(builder, Shader::new(kernel, threads), self.op.cache)?
            .constant("CHUNK_KEYS", CHUNK_KEYS)
            .constant("SPLITS", splits)
            .define("LOOKS_AHEAD", self.op.looks_ahead)
            .u32_arg("kv_heads", self.paged.heads)
            .f32_arg("scale", self.op.scale)
            .f32_arg("cap", self.op.cap.unwrap_or(0.0))
            .table("sinks", builder.weight_table(self.op.sinks)?)
            .value("q", &self.call.inputs[0])
            .value("y", &self.call.outputs[0]))
    }
}

/// Lets a shader read the keys and values in a cache.
pub(super) fn with_cache(
    builder: &mut Builder,
    shader: Shader,
    cache: celer_core::PagedId,
) -> Result<Shader> {
    let layout = builder.cache_layout(cache);
    let blocks = builder.cache_blocks(cache)?;
    let (loader, element) = match layout.storage {
        Storage::Float(dtype) => (kernels::KV_LOAD_FLOAT, Element::Vec4(dtype)),
        Storage::Int8 => (kernels::KV_LOAD_INT8, Element::Scalar(DType::U32)),
    };
    Ok(layout.declare(shader).include(loader).sliced("cache", blocks, element, Access::Read))
}

/// The vectors that hold this many elements.
fn vec4s(elements: usize) -> usize {
    elements.div_ceil(4)
}
