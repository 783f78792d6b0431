//! Ops that only fusion rules ask for. A backend may provide any of them, or none.

use anyhow::{Result, ensure};

use super::{
    ADD, Activation, EXPERT_LINEAR, ExpertLinear, KV_APPEND, LINEAR, Linear, RMS_NORM, ROPE, RmsNorm, Rope,
    count_of, expect_width, inputs,
};
use crate::{Op, PagedId, Shape};

/// `[a, b]`: gives `[sum, normed]`, the very bytes of [`ADD`] and then [`RMS_NORM`] over the whole row.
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

/// `[q, k, v]`: gives the turned `q`, and caches the turned `k` with `v`. The very bytes of [`ROPE`] twice
/// and [`KV_APPEND`].
pub const FUSED_ROPE_QK_APPEND: Op<RopeAppend> = Op {
    name: "fused_rope_qk_append",
    shapes: |op, shapes| {
        let [q, k, v] = inputs(shapes)?;
        expect_width("the rotary head", op.rope.head_dim, op.cache.layout.key_dim)?;
        (KV_APPEND.shapes)(&op.cache, &[k, v])?;
        (ROPE.shapes)(&op.rope, &[q])
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct RopeAppend {
    pub rope: Rope,
    pub cache: PagedId,
}

/// A gated weight alternates this many rows of the gate's projection with as many of the other's.
pub const GATE_RUN: usize = 8;

/// `[x]`, or `[x, residual]`: a [`LINEAR`] with its neighbours folded in, applied in the fields' order.
pub const FUSED_LINEAR: Op<FusedLinear> = Op {
    name: "fused_linear",
    shapes: |op, shapes| {
        let (x, residual) = shapes.split_at(shapes.len().min(1));
        let mut y = (LINEAR.shapes)(&op.linear, x)?[0];
        op.norm.map_or(Ok(()), |norm| expect_width("the gain", norm.gain.rows, x[0].width))?;
        if op.gate.is_some() {
            y = halved(y, y.width)?;
        }
        ensure!(
            residual.len() == usize::from(op.residual.is_some()),
            "a residual needs an input and a factor"
        );
        op.residual.map_or(Ok(vec![y]), |factor| (ADD.shapes)(&factor, &[residual[0], y]))
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedLinear {
    /// Normalises the whole input row first.
    pub norm: Option<RmsNorm>,
    pub linear: Linear,
    /// Combines the two projections that the weight [interleaves](GATE_RUN).
    pub gate: Option<Activation>,
    /// Multiplies the result, which is then added to the second input.
    pub residual: Option<f32>,
}

impl From<Linear> for FusedLinear {
    fn from(linear: Linear) -> Self {
        Self { norm: None, linear, gate: None, residual: None }
    }
}

/// `[x, ids]`: an [`EXPERT_LINEAR`] whose weight [interleaves](GATE_RUN) two projections, and their gating.
pub const GATED_EXPERT_LINEAR: Op<GatedExpertLinear> = Op {
    name: "gated_expert_linear",
    shapes: |op, shapes| {
        let y = (EXPERT_LINEAR.shapes)(&op.experts, shapes)?[0];
        Ok(vec![halved(y, op.experts.linear.rows_of_each(op.experts.experts)?)?])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatedExpertLinear {
    pub experts: ExpertLinear,
    pub gate: Activation,
}

/// The shape of `y` after gating, where each matrix has `rows` interleaved rows.
fn halved(y: Shape, rows: usize) -> Result<Shape> {
    count_of("a pair of interleaved runs", 2 * GATE_RUN, rows)?;
    Ok(y.with(y.width / 2, y.kind))
}
