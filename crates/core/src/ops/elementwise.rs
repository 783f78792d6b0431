//! Norms, sums and activations.

use super::{count_of, expect_width, inputs};
use crate::{Kind, Op, Param};

/// `[x]`: `x / sqrt(mean(x²) + eps) * (offset + gain)`. A gain shorter than the row normalises each run of
/// its length apart, as for attention heads.
pub const RMS_NORM: Op<RmsNorm> = Op {
    name: "rms_norm",
    shapes: |norm, shapes| {
        let [x] = inputs(shapes)?;
        count_of("the gain's length", norm.gain.rows, x.width)?;
        Ok(vec![x.with(x.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RmsNorm {
    pub gain: Param,
    pub eps: f32,
    /// 1 for families that store the gain as its distance from one, else 0.
    pub offset: f32,
}

/// `[a, b]`: `a + factor * b`, where the attribute is the factor.
pub const ADD: Op<f32> = Op {
    name: "add",
    shapes: |_, shapes| {
        let [a, b] = inputs(shapes)?;
        expect_width("the second input", b.width, a.width)?;
        Ok(vec![a.with(a.width, Kind::Exact)])
    },
};

/// `[x]`: `cap * tanh(x * factor / cap)`, or `x * factor` with no cap.
pub const SCALE: Op<Scale> = Op {
    name: "scale",
    shapes: |_, shapes| {
        let [x] = inputs(shapes)?;
        Ok(vec![x.with(x.width, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    pub factor: f32,
    pub cap: Option<f32>,
}

/// `[gate, up]`: `activation(gate) * up`. Each element of a narrower gate covers a run of `up`.
pub const GATED: Op<Activation> = Op {
    name: "gated",
    shapes: |_, shapes| {
        let [gate, up] = inputs(shapes)?;
        count_of("the gate's width", gate.width, up.width)?;
        Ok(vec![up.with(up.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU through the error function.
    Gelu,
    /// GELU through its tanh approximation.
    GeluTanh,
    Sigmoid,
    /// `g * sigmoid(alpha * g) * (u + 1)`, with `g = min(gate, limit)` and `u = clamp(up, ±limit)`.
    ClampedSilu {
        alpha: f32,
        limit: f32,
    },
}
