//! One attention of the plan, as both of its kernels see it.

use anyhow::Result;
use celer_core::ops::{self, RmsNorm};
use celer_core::{Call, DType, Storage};
use celer_gpu_kernels::{
    Builder, CacheArg, KernelSource, RopeAppend, RopeParts, ScoringArg, SourceFile, Tensor,
};

use super::fusion::RopeAttention;
use crate::hardware::{ROW_PADDING_BYTES, padded_row_bytes};

/// A head that is larger than this needs so many registers that a block takes fewer queries or keys at a time.
const LARGEST_USUAL_HEAD_DIM: usize = 128;
/// A warp has registers for this much of the outputs of 16 queries.
pub(super) const MAX_WARP_OUTPUT_DIM: usize = 256;

pub(super) struct Problem {
    pub(super) head_dim: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) rope_pairs: usize,
    /// The norm of each head of the queries, of the keys and of the values.
    pub(super) norms: [Option<RmsNorm>; 3],
    /// The op does more than attend.
    pub(super) prepares_inputs: bool,
    /// The op is given the new keys and values, and has to append them to the cache.
    pub(super) appends: bool,
    pub(super) looks_ahead: bool,
    /// The inputs, and whatever is done to them before attention.
    pub(super) inputs: RopeAppend,
    pub(super) cache: CacheArg,
    pub(super) scoring: ScoringArg,
    pub(super) y: Tensor,
    storage: Storage,
}

impl Problem {
    pub(super) fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let RopeAttention { q_norm, k_norm, v_norm, q_scale, rope, attention } =
            RopeAttention::of(&call.node)?;
        let [q, k, v] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        let layout = attention.cache.layout;
        let appends = call.inputs.len() > 1;
        let parts = RopeParts {
            head_dim: layout.key_dim,
            q,
            k,
            v,
            q_norm,
            k_norm,
            v_norm,
            q_scale,
            rope: rope.as_ref(),
            cache: if appends { Some(attention.cache) } else { None },
        };
        Ok(Self {
            head_dim: layout.key_dim,
            heads: q.width / layout.key_dim,
            kv_heads: layout.heads,
            rope_pairs: rope.as_ref().map_or(0, |rope| rope.frequencies.len()),
            norms: [q_norm, k_norm, v_norm],
            prepares_inputs: call.node.op != ops::ATTENTION.name,
            appends,
            looks_ahead: attention.looks_ahead,
            inputs: RopeAppend::new(builder, parts)?,
            cache: CacheArg::new(builder, attention.cache)?,
            scoring: ScoringArg::new(builder, &attention)?,
            y,
            storage: builder.storage(attention.cache),
        })
    }

    /// A kernel with the macros that describe the heads, RoPE and the cache.
    pub(super) fn kernel(&self, file: SourceFile, entry: &'static str) -> KernelSource {
        self.inputs.kernel.sibling(file, entry).define("KV", self.storage)
    }

    pub(super) fn has_large_heads(&self) -> bool {
        self.head_dim > LARGEST_USUAL_HEAD_DIM
    }

    pub(super) fn has_huge_heads(&self) -> bool {
        self.head_dim > MAX_WARP_OUTPUT_DIM
    }

    pub(super) fn has_int8_cache(&self) -> bool {
        self.storage == Storage::Int8
    }

    /// The bytes of one query head in shared memory, as kv_tile.cuh pads it.
    pub(super) fn query_row_bytes(&self) -> usize {
        padded_row_bytes(self.head_dim)
    }

    /// The same for one key or value.
    pub(super) fn kv_row_bytes(&self) -> usize {
        let element_bytes = if self.has_int8_cache() { size_of::<i8>() } else { DType::Bf16.bytes() };
        self.head_dim * element_bytes + ROW_PADDING_BYTES
    }
}
