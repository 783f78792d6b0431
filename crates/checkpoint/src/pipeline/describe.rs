//! Describes a model whose main graph ends in a vector or a score for each text.

use anyhow::{Result, ensure};
use celer_core::ops::{self, Activation, LayerNorm, Matmul, RmsNorm, Scale};
use celer_core::{
    Architecture, Config, Graph, Kind, Module, NamedGraph, OwnHead, Pooling, Readout, Role, Rows, Value,
    Weights,
};

use super::modules::{Dense, DenseActivation, Step};
use super::{Head, Pipeline, Pooled, Task};

/// That of torch's LayerNorm.
const LAYER_NORM_EPS: f32 = 1e-5;
/// It only keeps a vector of zeros from being divided by zero.
const NORMALIZE_EPS: f32 = 1e-24;

impl Pipeline {
    /// A reranker that is an ordinary language model is described as one.
    pub(crate) fn describe(
        &self,
        family: &Architecture,
        config: &Config,
        own_head: OwnHead,
    ) -> Result<Module> {
        let mut g = Graph::default();
        g.readout = match &self.head {
            Head::Answer(_) => return family.describe_with(config, own_head),
            Head::Classifier => Readout::Score,
            Head::Pooled(pooled) if pooled.poolings == [Pooling::Last] => Readout::LastState,
            Head::Pooled(_) => Readout::States,
        };
        let mut x = (family.build)(&mut g, config, Weights::default())?;
        if let Head::Pooled(pooled) = &self.head {
            let rows = g.shape(x).rows;
            let has_states = g.shape(x).width == config.width("hidden_size")?
                && (rows == Rows::Tokens || g.readout == Readout::LastState);
            ensure!(has_states, "this family does not give its hidden states, so it can't {}", self.task);
            x = pooled.apply(&mut g, x)?;
        }
        let shape = g.shape(x);
        ensure!(
            self.task != Task::Rerank || shape.width == 1,
            "a reranker must give one score, not {}",
            shape.width
        );
        if shape.kind != Kind::Exact {
            x = g.op(ops::SCALE, [x], Scale::NONE)?;
        }
        g.output(NamedGraph::POOLED, x)?;
        g.finish(x)
    }

    /// The subfolders that hold weights. A tensor in one is declared with the folder's name before its own.
    pub(crate) fn weight_folders(&self) -> Vec<&str> {
        let Head::Pooled(pooled) = &self.head else { return Vec::new() };
        let folders = pooled.steps.iter().filter_map(|step| match step {
            Step::Dense(Dense { folder, .. }) | Step::LayerNorm { folder } => Some(folder.as_str()),
            Step::Normalize => None,
        });
        folders.collect()
    }
}

impl Pooled {
    fn apply(&self, g: &mut Graph, states: Value) -> Result<Value> {
        let mut x = g.pool(states, self.poolings[0])?;
        for &pooling in &self.poolings[1..] {
            let next = g.pool(states, pooling)?;
            x = g.op(ops::CONCAT, [x, next], 1)?;
        }
        for (index, step) in self.steps.iter().enumerate() {
            x = match step {
                Step::Dense(dense) => dense.apply(g, x)?,
                Step::LayerNorm { folder } => layer_norm(g, x, &Weights::default().at(folder).at("norm"))?,
                Step::Normalize if index + 1 == self.steps.len() => x,
                Step::Normalize => normalize(g, x)?,
            };
        }
        Ok(x)
    }
}

impl Dense {
    fn apply(&self, g: &mut Graph, x: Value) -> Result<Value> {
        let h = self.project(g, x, "linear", self.bias)?;
        let h = match self.activation {
            DenseActivation::Identity => h,
            DenseActivation::Tanh => g.op(ops::SCALE, [h], Scale::TANH)?,
            DenseActivation::Gelu => g.op(ops::GATED, [h, h], Activation::NormalCdf)?,
            DenseActivation::Relu => g.op(ops::GATED, [h, h], Activation::Step)?,
            DenseActivation::Silu => g.op(ops::GATED, [h, h], Activation::Sigmoid)?,
        };
        if !self.residual {
            return Ok(h);
        }
        let input = if g.shape(x).width == self.width { x } else { self.project(g, x, "residual", false)? };
        g.op(ops::ADD, [input, h], 1.0)
    }

    /// It runs only once for each text, so nothing would be gained by quantizing it.
    fn project(&self, g: &mut Graph, x: Value, name: &str, bias: bool) -> Result<Value> {
        let module = Weights::default().at(&self.folder).at(name);
        let weight = g.declare(module.matrix(self.width, g.shape(x).width).with_role(Role::Small));
        let bias = bias.then(|| g.declare(module.at("bias").vector(self.width)));
        g.op(ops::MATMUL, [x], Matmul { bias, kind: Kind::Exact, ..Matmul::new(weight) })
    }
}

fn layer_norm(g: &mut Graph, x: Value, module: &Weights) -> Result<Value> {
    let width = g.shape(x).width;
    let (gain, bias) = (g.declare(module.gain(width)), g.declare(module.at("bias").vector(width)));
    g.op(ops::LAYER_NORM, [x], LayerNorm { gain, bias, eps: LAYER_NORM_EPS, is_in_stream: false })
}

/// A vector's length is its root mean square times the root of its width.
fn normalize(g: &mut Graph, x: Value) -> Result<Value> {
    let width = g.shape(x).width;
    let gain = g.constant(width, 1, (width as f32).sqrt().recip());
    g.op(ops::RMS_NORM, [x], RmsNorm { gain, eps: NORMALIZE_EPS, offset: 0.0 })
}
