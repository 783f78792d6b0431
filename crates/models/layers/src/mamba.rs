//! [Mamba-2](https://arxiv.org/abs/2405.21060), a state space layer whose state has a fixed size.

use anyhow::Result;
use celer_core::ops::{self, SelectiveScan};
use celer_core::{Config, Graph, Value, Weights};
use serde_json::{Value as Json, json};

use crate::linear::split;
use crate::{Block, Convolution, Norm, linear};

#[derive(Clone, Debug)]
pub struct Mamba2 {
    /// Its module within a layer.
    pub name: &'static str,
    pub heads: usize,
    pub head_dim: usize,
    /// Neighbouring heads form this many groups, each with its own `B`, `C` and norm.
    pub groups: usize,
    pub state_dim: usize,
    pub conv: Convolution,
    /// Whether the input and output projections have biases.
    pub bias: bool,
    pub step_limits: [f32; 2],
    pub norm: Norm,
}

impl Mamba2 {
    /// The least and the greatest time step.
    pub fn step_limits(config: &Config) -> Result<[f32; 2]> {
        const KEY: &str = "time_step_limit";
        let Some(limits) = config.optional::<[Json; 2]>(KEY)? else { return Ok([0.0, f32::MAX]) };
        // JSON has no infinity, so Python and transformers each have a spelling of their own for it.
        let infinities = [json!("Infinity"), json!({"__float__": "Infinity"})];
        let number = |limit| if infinities.contains(&limit) { Some(f64::INFINITY) } else { limit.as_f64() };
        match limits.map(number) {
            [Some(min), Some(max)] if min <= max => Ok([min, max].map(|limit| (limit as f32).min(f32::MAX))),
            _ => Err(config.invalid(KEY, "two numbers in order")),
        }
    }
}

impl Block for Mamba2 {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let Self { heads, head_dim, state_dim, step_limits: [min_step, max_step], .. } = *self;
        let (w, hidden) = (layer.at(self.name), g.shape(x).width);
        let (width, group_width) = (heads * head_dim, self.groups * state_dim);
        let channels = width + 2 * group_width;

        let projected = linear(g, x, w.at("in_proj"), width + channels + heads, self.bias)?;
        let [gate, xbc, dt] = split(g, projected, [width, channels, heads])?;
        let xbc = self.conv.apply(g, xbc, w.at("conv1d"))?;
        let [x, b, c] = split(g, xbc, [width, group_width, group_width])?;

        let [a_log, dt_bias, skip] =
            ["A_log", "dt_bias", "D"].map(|name| g.declare(w.at(name).vector(heads)));
        let state = g.states.add_recurrent(width * state_dim);
        let scan = SelectiveScan { head_dim, state_dim, a_log, dt_bias, skip, min_step, max_step, state };
        let h = g.op(ops::SELECTIVE_SCAN, [x, b, c, dt, gate], scan)?;
        let h = self.norm.per_group(g, h, w.at("norm"), self.groups)?;
        linear(g, h, w.at("out_proj"), hidden, self.bias)
    }
}
