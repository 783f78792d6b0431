//! The gated MLP, `down(activation(gate(x)) * up(x))`. With SiLU it is SwiGLU, and with GELU it is GeGLU.
//!
//! Reference: [GLU Variants Improve Transformer](https://arxiv.org/abs/2002.05202).

use anyhow::Result;
use celer_core::ops::{self, Activation, Matmul};
use celer_core::{Config, Declared, Graph, Origin, Value, Weights};

use crate::Block;

#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    /// Its module within a layer.
    pub name: &'static str,
    pub width: usize,
    pub activation: Activation,
    /// Without a gate projection, the up projection gates itself.
    pub gated: bool,
    pub bias: bool,
    /// Where checkpoints keep a projection's tensors.
    pub weights: fn(&MlpProjection) -> Origin,
}

/// The weight or the bias of one of an MLP's projections, for a family to say how it is stored.
#[derive(Clone, Debug)]
pub struct MlpProjection {
    /// The module that holds the MLP's.
    pub layer: Weights,
    /// The MLP's module.
    pub module: Weights,
    /// `gate_proj`, `up_proj` or `down_proj`.
    pub name: &'static str,
    /// Which half of a fused tensor it is: 0 for `gate_proj`, 1 for `up_proj`, and none for `down_proj`.
    pub half: Option<usize>,
    leaf: &'static str,
    shape: [usize; 2],
}

impl MlpProjection {
    /// The name that most families use.
    pub fn usual(&self) -> Origin {
        self.within(self.module.at(self.name))
    }

    /// The name that the first Llama's code gave it.
    pub fn numbered(&self) -> Origin {
        self.within(self.module.at(numbered_name(self.half)))
    }

    /// The two modules of an MLP that has no gate.
    pub fn up_or_down(&self, up: &str, down: &str) -> Origin {
        self.within(self.module.at(if self.half.is_some() { up } else { down }))
    }

    /// Two modules for all three projections. In the first, the gate rows come before the up rows.
    pub fn fused(&self, gate_up: &str, down: &str) -> Origin {
        let [rows, cols] = self.shape;
        let Some(half) = self.half else { return self.within(self.module.at(down)) };
        let both = Self { shape: [2 * rows, cols], ..self.clone() };
        both.within(self.module.at(gate_up)).rows(half * rows..(half + 1) * rows, 2 * rows)
    }

    pub fn within(&self, module: Weights) -> Origin {
        let axes = if self.leaf == "bias" { 1 } else { 2 };
        module.at(self.leaf).tensor(&self.shape[..axes])
    }
}

/// `w1`, `w3` or `w2`, for the gate, up or down projection.
pub(crate) fn numbered_name(half: Option<usize>) -> &'static str {
    half.map_or("w2", |half| ["w1", "w3"][half])
}

impl Mlp {
    pub fn new(config: &Config) -> Result<Self> {
        let mlp =
            Self::sized("mlp", config.width("intermediate_size")?, Self::activation(config, "hidden_act")?);
        Ok(Self { bias: config.flag("mlp_bias")?, ..mlp })
    }

    pub fn sized(name: &'static str, width: usize, activation: Activation) -> Self {
        Self { name, width, activation, gated: true, bias: false, weights: MlpProjection::usual }
    }

    /// `down(relu(up(x))²)`, as in [Primer](https://arxiv.org/abs/2109.08668).
    pub fn squared_relu(name: &'static str, width: usize) -> Self {
        Self { gated: false, ..Self::sized(name, width, Activation::Relu) }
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

    /// For an MLP with no gate projection: the gating by which a value gives itself the activation that `key` names.
    pub fn self_gate(config: &Config, key: &str) -> Result<Activation> {
        if config.get::<String>(key)? == "relu" {
            return Ok(Activation::Step);
        }
        Ok(match Self::activation(config, key)? {
            Activation::Gelu => Activation::NormalCdf,
            Activation::GeluTanh => Activation::NormalCdfTanh,
            _ => Activation::Sigmoid,
        })
    }
}

impl Block for Mlp {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let hidden = g.shape(x).width;
        let project = |g: &mut Graph, x, name, half, rows| {
            let (module, cols) = (layer.at(self.name), g.shape(x).width);
            let weight = MlpProjection {
                layer: layer.clone(),
                module,
                name,
                half,
                leaf: "weight",
                shape: [rows, cols],
            };
            let bias = MlpProjection { leaf: "bias", ..weight.clone() };
            let weight = g.declare(Declared::matrix(rows, cols, (self.weights)(&weight)));
            let bias = self.bias.then(|| g.declare(Declared::vector(rows, (self.weights)(&bias))));
            g.op(ops::MATMUL, [x], Matmul { bias, ..Matmul::new(weight) })
        };
        let gate = self.gated.then(|| project(g, x, "gate_proj", Some(0), self.width)).transpose()?;
        let up = project(g, x, "up_proj", Some(1), self.width)?;
        let h = g.op(ops::GATED, [gate.unwrap_or(up), up], self.activation)?;
        project(g, h, "down_proj", None, hidden)
    }
}
