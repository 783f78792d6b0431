//! The gated MLP, `down(activation(gate(x)) * up(x))`. With SiLU it is SwiGLU, and with GELU it is GeGLU.
//!
//! Reference: [GLU Variants Improve Transformer](https://arxiv.org/abs/2002.05202).

use anyhow::Result;
use celer_core::ops::{self, Activation};
use celer_core::{Config, Graph, Value, Weights};

use crate::{Block, linear, linear_part};

#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    /// Its module within a layer.
    pub name: &'static str,
    pub width: usize,
    pub activation: Activation,
    pub bias: bool,
    /// Whether one `gate_up_proj` holds the gate projection's rows and then the up projection's.
    pub fused: bool,
}

impl Mlp {
    pub fn new(config: &Config) -> Result<Self> {
        let mlp =
            Self::sized("mlp", config.width("intermediate_size")?, Self::activation(config, "hidden_act")?);
        Ok(Self { bias: config.flag("mlp_bias")?, ..mlp })
    }

    pub fn sized(name: &'static str, width: usize, activation: Activation) -> Self {
        Self { name, width, activation, bias: false, fused: false }
    }

    /// The activation that `key` names, or SiLU if neither the config nor the family's defaults have it.
    pub fn activation(config: &Config, key: &str) -> Result<Activation> {
        match config.optional::<String>(key)?.or_else(|| config.get(key).ok()).as_deref() {
            None | Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu") => Ok(Activation::Gelu),
            Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Activation::GeluTanh),
            Some(_) => Err(config.invalid(key, "silu, gelu or gelu_pytorch_tanh")),
        }
    }
}

impl Block for Mlp {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let (w, width) = (layer.at(self.name), self.width);
        let mut project = |name, rows: std::ops::Range<usize>| match self.fused {
            true => linear_part(g, x, w.at("gate_up_proj"), 2 * width, self.bias, (rows, 2 * width)),
            false => linear(g, x, w.at(name), width, self.bias),
        };
        let inputs = [project("gate_proj", 0..width)?, project("up_proj", width..2 * width)?];
        let h = g.op(ops::GATED, inputs, self.activation)?;
        linear(g, h, w.at("down_proj"), g.shape(x).width, self.bias)
    }
}
