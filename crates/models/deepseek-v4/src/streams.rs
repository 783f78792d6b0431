//! The residual streams. Each block reads a weighted sum of them, and then they are mixed with its result.

use celer_core::ops::{self, Matmul, StreamWeights};
use celer_core::{Config, Declared, Graph, Kind, Role, Value, Weights};
use celer_layers::{Block, Norm, Result};

pub(crate) struct Streams {
    pub(crate) count: usize,
    iterations: usize,
    eps: f32,
    norm: Norm,
}

impl Streams {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let count = config.count("hc_mult")?;
        if count > StreamWeights::MAX_STREAMS {
            return Err(config.invalid("hc_mult", format_args!("at most {}", StreamWeights::MAX_STREAMS)));
        }
        let (iterations, eps) = (config.count("hc_sinkhorn_iters")?, config.positive("hc_eps")?);
        Ok(Self { count, iterations, eps, norm: Norm::new(config)? })
    }

    /// The streams after `block`, whose connections and norm are in the two named modules.
    pub(crate) fn add_block(
        &self,
        g: &mut Graph,
        x: Value,
        layer: &Weights,
        [connections, norm]: [&str; 2],
        block: &dyn Block,
    ) -> Result<Value> {
        let tensors = ["fn", "base", "scale"].map(|name| layer.at(connections).at(name));
        let width = self.count * (2 + self.count);
        let weights = self.weights(g, x, tensors, width, 3)?;
        let reading = g.op(ops::SLICE, [weights], 0..self.count)?;
        let mixing = g.op(ops::SLICE, [weights], self.count..width)?;

        let h = g.op(ops::EXPERT_SUM, [x, reading], ())?;
        let h = self.norm.apply(g, h, layer.at(norm))?;
        let h = block.apply(g, h, layer)?;
        g.op(ops::MIX_STREAMS, [x, h, mixing], ())
    }

    /// The one stream that the head reads.
    pub(crate) fn join(&self, g: &mut Graph, x: Value, module: &Weights) -> Result<Value> {
        let tensors = ["hc_fn", "hc_base", "hc_scale"].map(|name| module.at(name));
        let reading = self.weights(g, x, tensors, self.count, 1)?;
        g.op(ops::EXPERT_SUM, [x, reading], ())
    }

    fn weights(
        &self,
        g: &mut Graph,
        x: Value,
        tensors: [Weights; 3],
        width: usize,
        parts: usize,
    ) -> Result<Value> {
        let ([projection, bias, scales], cols) = (tensors, g.shape(x).width);
        let h = self.norm.weightless(g, x, cols)?;
        let weight = Declared::matrix(width, cols, projection.tensor(&[width, cols]));
        let weight = g.declare(weight.with_role(Role::Small));
        let logits = g.op(ops::MATMUL, [h], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
        let (scales, bias) = (g.declare(scales.vector(parts)), g.declare(bias.vector(width)));
        let Self { count: streams, iterations, eps, .. } = *self;
        g.op(ops::STREAM_WEIGHTS, [logits], StreamWeights { streams, scales, bias, iterations, eps })
    }
}
