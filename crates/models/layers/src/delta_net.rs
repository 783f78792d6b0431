//! [Gated DeltaNet](https://arxiv.org/abs/2412.06464), a linear attention whose recurrent state has a fixed size.

use anyhow::{Result, ensure};
use celer_core::ops::{self, Activation, DeltaRule, Matmul};
use celer_core::{Config, Declared, Graph, Value, Weights};

use crate::linear::split;
use crate::{Block, Convolution, Decoder, Norm, linear, linear_part};

#[derive(Clone, Debug)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_heads: usize,
    pub value_dim: usize,
    pub projections: DeltaProjections,
    pub conv: Convolution,
    pub norm: Norm,
    /// The activation of the gate on its result.
    pub gate: Activation,
}

/// How the input projections are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeltaProjections {
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Separate,
    /// `in_proj_qkvz` and `in_proj_ba`, in which the rows that go with one key head stand together.
    ByKeyHead,
}

impl DeltaNet {
    pub fn new(config: &Config, projections: DeltaProjections) -> Result<Self> {
        config.only("hidden_act", "silu")?;
        let key_heads = config.count("linear_num_key_heads")?;
        let value_heads = config.count("linear_num_value_heads")?;
        ensure!(
            value_heads.is_multiple_of(key_heads),
            config.invalid("linear_num_key_heads", "a divisor of `linear_num_value_heads`")
        );
        Ok(Self {
            key_heads,
            key_dim: config.count("linear_key_head_dim")?,
            value_heads,
            value_dim: config.count("linear_value_head_dim")?,
            projections,
            conv: Convolution { taps: config.count("linear_conv_kernel_dim")?, bias: false, silu: true },
            norm: Norm::new(config)?,
            gate: Activation::Silu,
        })
    }

    /// The norm of the model around it, which multiplies by `1 + weight`. MLX's checkpoints have the 1 already added.
    /// MLX also reorders the convolution's axes, so that tensor's shape tells the two kinds apart.
    pub fn offset_norm(&self, config: &Config, decoder: &Decoder, recurrent: &[bool]) -> Result<Norm> {
        let Some((layer, _)) = decoder.layers().zip(recurrent).find(|(_, recurrent)| **recurrent) else {
            return Err(config.invalid("layer_types", "a list with some `linear_attention`"));
        };
        let witness = (layer.at("linear_attn.conv1d.weight"), self.conv.mlx_shape(self.channels()).into());
        Ok(Norm { whole_beside: Some(witness), ..self.norm.clone() })
    }

    /// The queries, keys and values, side by side.
    fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The input of the convolution, the output gate, and what each head's decay and rate are made from.
    fn project(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<[Value; 4]> {
        let Self { key_heads, key_dim, value_heads, .. } = *self;
        let values = value_heads * self.value_dim;
        if self.projections == DeltaProjections::Separate {
            return Ok([
                linear(g, x, w.at("in_proj_qkv"), self.channels(), false)?,
                linear(g, x, w.at("in_proj_z"), values, false)?,
                linear(g, x, w.at("in_proj_a"), value_heads, false)?,
                linear(g, x, w.at("in_proj_b"), value_heads, false)?,
            ]);
        }

        let (hidden, rows) = (g.shape(x).width, self.channels() + values);
        let (period, gate_start) = (rows / key_heads, self.channels() / key_heads);
        let picks = vec![0..key_dim, key_dim..2 * key_dim, 2 * key_dim..gate_start];
        let qkv = w.at("in_proj_qkvz").weight(&[rows, hidden]).rows_in_turn(picks, period);
        let qkv = g.declare(Declared::matrix(self.channels(), hidden, qkv));
        let group = value_heads / key_heads;
        Ok([
            g.op(ops::MATMUL, [x], Matmul::new(qkv))?,
            linear_part(g, x, w.at("in_proj_qkvz"), rows, false, (gate_start..period, period))?,
            linear_part(g, x, w.at("in_proj_ba"), 2 * value_heads, false, (group..2 * group, 2 * group))?,
            linear_part(g, x, w.at("in_proj_ba"), 2 * value_heads, false, (0..group, 2 * group))?,
        ])
    }
}

impl Block for DeltaNet {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let Self { key_dim, value_dim, value_heads, .. } = *self;
        let (keys, values) = (self.key_heads * key_dim, value_heads * value_dim);
        let w = layer.at("linear_attn");
        let [qkv, gate, decay, rate] = self.project(g, x, &w)?;

        let qkv = self.conv.apply(g, qkv, w.at("conv1d"))?;
        let [q, k, v] = split(g, qkv, [keys, keys, values])?;
        let [a_log, dt_bias] = ["A_log", "dt_bias"].map(|name| g.declare(w.at(name).vector(value_heads)));
        let state = g.states.add_recurrent(values * key_dim);
        let rule = DeltaRule { key_dim, value_dim, a_log, dt_bias, state };
        let h = g.op(ops::DELTA_RULE, [q, k, v, decay, rate], rule)?;

        let h = self.norm.per_head(g, h, w.at("norm"), value_dim)?;
        let h = g.op(ops::GATED, [gate, h], self.gate)?;
        linear(g, h, w.at("out_proj"), g.shape(x).width, false)
    }
}
