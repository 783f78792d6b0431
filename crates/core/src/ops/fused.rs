//! Ops that only fusion rules ask for. A backend may provide any of them, or none.

use super::{ADD, KV_APPEND, RMS_NORM, ROPE, RmsNorm, Rope, before_positions, expect_width, inputs};
use crate::{Op, PagedId};

/// `[a, b]`: gives `[sum, normed]`, bit-identical to [`ADD`] and then [`RMS_NORM`] over the whole row.
pub const FUSED_ADD_RMS_NORM: Op<AddRmsNorm> = Op {
    name: "fused_add_rms_norm",
    shapes: |op, shapes| {
        let sum = (ADD.shapes)(&op.factor, shapes)?;
        expect_width("the gain", op.norm.gain.rows, sum[0].width)?;
        Ok(vec![sum[0], (RMS_NORM.shapes)(&op.norm, &sum)?[0]])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddRmsNorm {
    pub factor: f32,
    pub norm: RmsNorm,
}

/// `[q, k, v, positions]`: gives the rotated `q`, and caches the rotated `k` with `v`. It is bit-identical to
/// [`ROPE`] twice and [`KV_APPEND`].
pub const FUSED_ROPE_QK_APPEND: Op<RopeAppend> = Op {
    name: "fused_rope_qk_append",
    shapes: |op, shapes| {
        let [q, k, v] = inputs(before_positions(shapes)?)?;
        expect_width("the rotary head", op.rope.head_dim, op.cache.layout.key_dim)?;
        (KV_APPEND.shapes)(&op.cache, &[k, v])?;
        (ROPE.shapes)(&op.rope, &[q, shapes[3]])
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct RopeAppend {
    pub rope: Rope,
    pub cache: PagedId,
}
