//! The residual streams. A block reads their gated mean, and each stream gates what it takes of the result.

use celer_core::ops::{self, Activation, Matmul, Scale};
use celer_core::{Config, Graph, Role, Value, Weights};
use celer_layers::{Block, Norm, Result, linear, repeat};

pub(crate) struct Streams {
    pub(crate) count: usize,
    /// The bottleneck through which the reading gates are made.
    rank: usize,
    norm: Norm,
}

impl Streams {
    pub(crate) fn new(config: &Config, norm: &Norm) -> Result<Self> {
        Ok(Self { count: config.count("hc_count")?, rank: config.width("hc_lowrank")?, norm: norm.clone() })
    }

    /// The streams after `block`, whose gates are in the module `connection`.
    pub(crate) fn add_block(
        &self,
        g: &mut Graph,
        x: Value,
        layer: &Weights,
        connection: &str,
        block: &dyn Block,
    ) -> Result<Value> {
        let w = layer.at(connection);
        let normed = self.norm.per_group(g, x, w.at("hc_norm"), self.count)?;
        let h = self.gated_mean(g, normed, &w)?;
        let h = block.apply(g, h, layer)?;

        let weight = w.at("block_inject_weight").matrix(self.count, g.shape(x).width);
        let weight = g.declare(weight.with_role(Role::Router));
        let gates = g.op(ops::MATMUL, [normed], Matmul::new(weight))?;
        let inputs = [self.over_count(g, gates)?, repeat(g, h, self.count)?];
        let taken = g.op(ops::GATED, inputs, Activation::Sigmoid)?;
        g.op(ops::ADD, [x, taken], 2.0)
    }

    /// The one stream that the head reads.
    pub(crate) fn join(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let normed = self.norm.per_group(g, x, w.at("hc_norm"), self.count)?;
        self.gated_mean(g, normed, w)
    }

    fn gated_mean(&self, g: &mut Graph, normed: Value, w: &Weights) -> Result<Value> {
        let width = g.shape(normed).width;
        let h = linear(g, normed, w.at("input_mix_weight_down"), self.rank, false)?;
        let h = self.over_count(g, h)?;
        // A value times its own sigmoid is its SiLU.
        let h = g.op(ops::GATED, [h, h], Activation::Sigmoid)?;
        let gates = linear(g, h, w.at("input_mix_weight_up"), width, false)?;
        let gated = g.op(ops::GATED, [gates, normed], Activation::Sigmoid)?;

        let hidden = width / self.count;
        let mut sum = g.op(ops::SLICE, [gated], 0..hidden)?;
        for start in (hidden..width).step_by(hidden) {
            let stream = g.op(ops::SLICE, [gated], start..start + hidden)?;
            sum = g.op(ops::ADD, [sum, stream], 1.0)?;
        }
        self.over_count(g, sum)
    }

    fn over_count(&self, g: &mut Graph, x: Value) -> Result<Value> {
        g.op(ops::SCALE, [x], Scale { factor: (self.count as f32).recip(), cap: None })
    }
}
