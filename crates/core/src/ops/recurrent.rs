//! Ops that carry a fixed-size state from token to token.

use anyhow::{Result, ensure};

use super::{count_of, expect_width, inputs};
use crate::{Kind, Module, Op, Param, RecurrentId};

/// `[x]`: a causal convolution of each channel over time.
pub const CAUSAL_CONV: Op<CausalConv> = Op {
    name: "causal_conv",
    shapes: |conv, shapes| {
        let [x] = inputs(shapes)?;
        expect_width("the input", x.width, conv.taps.rows)?;
        conv.bias.map_or(Ok(()), |bias| expect_width("the bias", bias.rows, x.width))?;
        ensure!(
            conv.taps.cols >= 2 && conv.dilation > 0,
            "a convolution needs at least two taps, some way apart"
        );
        expect_width("the state", conv.state.len, x.width * (conv.reach() - 1))?;
        Ok(vec![x.with(x.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CausalConv {
    /// A row for each channel. Its last tap meets the current token.
    pub taps: Param,
    /// The distance between two taps.
    pub dilation: usize,
    pub bias: Option<Param>,
    /// Whether the result goes through SiLU.
    pub silu: bool,
    /// The inputs of the latest tokens.
    pub state: RecurrentId,
}

impl CausalConv {
    /// How many tokens its taps span.
    pub fn reach(&self) -> usize {
        (self.taps.cols - 1) * self.dilation + 1
    }

    /// For each channel, a weight for each token in [reach](Self::reach), with zeros between the taps.
    pub fn undilated_taps(&self, module: &Module) -> Result<Vec<f32>> {
        let taps = module.weight(self.taps)?.to_f32()?;
        let mut weights = vec![0.0; self.taps.rows * self.reach()];
        for (weights, taps) in weights.chunks_mut(self.reach()).zip(taps.chunks(self.taps.cols)) {
            weights.iter_mut().step_by(self.dilation).zip(taps).for_each(|(weight, &tap)| *weight = tap);
        }
        Ok(weights)
    }
}

/// `[q, k, v, a, b]`: the gated delta rule. Each value head keeps a matrix `S`, and for each token:
///
/// ```text
/// k = k / sqrt(Σk² + 1e-6);  q = q / sqrt(Σq² + 1e-6) / sqrt(key_dim)
/// S = S * exp(-exp(a_log) * softplus(a + dt_bias))
/// S = S + k ⊗ (sigmoid(b) * (v - kᵀS));  result = qᵀS
/// ```
///
/// Neighbouring value heads share a head of `q` and `k`. `a` and `b` have one element a value head.
pub const DELTA_RULE: Op<DeltaRule> = Op {
    name: "delta_rule",
    shapes: |rule, shapes| {
        let [q, k, v, a, b] = inputs(shapes)?;
        let heads = count_of("the value size", rule.value_dim, v.width)?;
        count_of("the number of key heads", count_of("the key size", rule.key_dim, k.width)?, heads)?;
        expect_width("the query", q.width, k.width)?;
        for width in [a.width, b.width, rule.a_log.rows, rule.dt_bias.rows] {
            expect_width("a gate", width, heads)?;
        }
        expect_width("the state", rule.state.len, v.width * rule.key_dim)?;
        Ok(vec![v.with(v.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    pub key_dim: usize,
    pub value_dim: usize,
    pub a_log: Param,
    pub dt_bias: Param,
    pub state: RecurrentId,
}

/// `[x, b, c, dt, z]`: the selective scan of [Mamba-2](https://arxiv.org/abs/2405.21060). Each head keeps a matrix
/// `S`, and for each token:
///
/// ```text
/// Δ = clamp(softplus(dt + dt_bias), min_step, max_step)
/// S = S * exp(-exp(a_log) * Δ) + Δ * x ⊗ b
/// result = (S c + skip * x) * silu(z)
/// ```
///
/// Neighbouring heads share a group of `b` and `c`. `dt` has one element a head.
pub const SELECTIVE_SCAN: Op<SelectiveScan> = Op {
    name: "selective_scan",
    shapes: |scan, shapes| {
        let [x, b, c, dt, z] = inputs(shapes)?;
        let heads = count_of("the head size", scan.head_dim, x.width)?;
        count_of("the number of groups", count_of("the state size", scan.state_dim, b.width)?, heads)?;
        expect_width("the third input", c.width, b.width)?;
        expect_width("the gate", z.width, x.width)?;
        for width in [dt.width, scan.a_log.rows, scan.dt_bias.rows, scan.skip.rows] {
            expect_width("a list of one value a head", width, heads)?;
        }
        expect_width("the state", scan.state.len, x.width * scan.state_dim)?;
        ensure!(scan.min_step <= scan.max_step, "the limits on the time step are in the wrong order");
        Ok(vec![x.with(x.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SelectiveScan {
    pub head_dim: usize,
    /// The size of one group of `b` or `c`.
    pub state_dim: usize,
    pub a_log: Param,
    pub dt_bias: Param,
    /// The paper's `D`.
    pub skip: Param,
    pub min_step: f32,
    pub max_step: f32,
    pub state: RecurrentId,
}
