//! Norms, sums and activations.

use anyhow::ensure;

use super::{before_positions, count_of, expect_width, inputs};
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

/// `[x]`: like [`RMS_NORM`] for each of some equal groups, except that every group has its own part of the gain.
pub const GROUP_RMS_NORM: Op<GroupRmsNorm> = Op {
    name: "group_rms_norm",
    shapes: |op, shapes| {
        let [x] = inputs(shapes)?;
        expect_width("the gain", op.norm.gain.rows, x.width)?;
        count_of("the number of groups", op.groups, x.width)?;
        Ok(vec![x.with(x.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupRmsNorm {
    pub norm: RmsNorm,
    pub groups: usize,
}

/// `[x]`: `(x - mean(x)) / sqrt(variance(x) + eps) * gain + bias`, over the whole row. It gives `[y]`, or
/// `[y, exact_y]` if it [is in the residual stream](LayerNorm::is_in_stream).
pub const LAYER_NORM: Op<LayerNorm> = Op {
    name: "layer_norm",
    shapes: |norm, shapes| {
        let [x] = inputs(shapes)?;
        expect_width("the gain", norm.gain.rows, x.width)?;
        expect_width("the bias", norm.bias.rows, x.width)?;
        let exact = norm.is_in_stream.then(|| x.with(x.width, Kind::Exact));
        Ok([x.with(x.width, Kind::Activation)].into_iter().chain(exact).collect())
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNorm {
    pub gain: Param,
    pub bias: Param,
    pub eps: f32,
    /// Its result is the residual stream from there on, as in BERT, so it is given in f32 too.
    pub is_in_stream: bool,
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

impl Scale {
    /// It only makes a value [exact](Kind::Exact).
    pub const NONE: Self = Self { factor: 1.0, cap: None };
    pub const TANH: Self = Self { factor: 1.0, cap: Some(1.0) };
}

/// `[x]`: `x` times the one value of a weight.
pub const LEARNED_SCALE: Op<Param> = Op {
    name: "learned_scale",
    shapes: |factor, shapes| {
        let [x] = inputs(shapes)?;
        expect_width("the factor", factor.rows * factor.cols, 1)?;
        Ok(vec![x.with(x.width, Kind::Exact)])
    },
};

/// `[x]`: `x`, held between the one value of the first weight and that of the second.
pub const CLAMP: Op<[Param; 2]> = Op {
    name: "clamp",
    shapes: |bounds, shapes| {
        let [x] = inputs(shapes)?;
        bounds.iter().try_for_each(|bound| expect_width("a bound", bound.rows * bound.cols, 1))?;
        Ok(vec![x.with(x.width, Kind::Activation)])
    },
};

/// `[x]`: `(x - bias) * gain`, where both have an element for each column.
pub const STANDARDIZE: Op<Standardize> = Op {
    name: "standardize",
    shapes: |op, shapes| {
        let [x] = inputs(shapes)?;
        expect_width("the bias", op.bias.rows, x.width)?;
        expect_width("the gain", op.gain.rows, x.width)?;
        Ok(vec![x.with(x.width, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Standardize {
    pub bias: Param,
    pub gain: Param,
}

/// `[x, positions]`: `x * (1 + beta * ln(1 + ⌊position / period⌋))`. On queries, it keeps attention sharp as the
/// context grows.
pub const POSITION_SCALE: Op<PositionScale> = Op {
    name: "position_scale",
    shapes: |scale, shapes| {
        let [x] = inputs(before_positions(shapes)?)?;
        ensure!(scale.period > 0, "a period must hold at least one token");
        Ok(vec![x.with(x.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PositionScale {
    pub beta: f32,
    pub period: usize,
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
    /// With one value as both inputs, this gives its squared ReLU.
    Relu,
    /// One for a positive gate, and otherwise zero. With one value as both inputs, this gives its ReLU.
    Step,
    /// The standard normal distribution function. With one value as both inputs, this gives its GELU.
    NormalCdf,
    /// The same through the tanh approximation.
    NormalCdfTanh,
    /// The plain product of the two inputs.
    Identity,
    /// The sigmoid of `sign(gate) * sqrt(max(|gate|, 1e-6))`.
    RootSigmoid,
    /// `silu(min(gate, limit)) * clamp(up, ±limit)`.
    LimitedSilu {
        limit: f32,
    },
    /// `g * sigmoid(alpha * g) * (u + 1)`, with `g = min(gate, limit)` and `u = clamp(up, ±limit)`.
    ClampedSilu {
        alpha: f32,
        limit: f32,
    },
}
