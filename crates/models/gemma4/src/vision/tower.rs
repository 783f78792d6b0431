//! The tower, whose layers are like the text model's.

use celer_core::ops::{self, Axis, Merging, Scale, Standardize};
use celer_core::{Config, Declared, Derived, Graph, Role, Tower, Value, Weights};
use celer_layers::{Attention, Mlp, Norm, Result, Rotary, linear, merge_patches};

use super::add_positions;

pub(super) const MODULE: &str = "vision_tower";
pub(super) const DEFAULTS: &str = r#"{"head_dim": 64, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 768,
    "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 16, "num_key_value_heads": 12,
    "patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10240, "rms_norm_eps": 1e-6,
    "rope_theta": 100}"#;

/// Gives a row for each token.
pub(super) fn apply(g: &mut Graph, config: &Config, tower: &Tower, patches: Value) -> Result<Value> {
    let (w, hidden) = (Weights::default().at(MODULE), config.width("hidden_size")?);
    let mut x = embed(g, config, patches, &w.at("patch_embedder"))?;
    let each = Layer::new(config)?;
    for layer in w.at("encoder.layers").each().take(config.count("num_hidden_layers")?) {
        x = each.apply(g, x, &layer)?;
    }
    let x = merge_patches(g, x, tower.merge, Merging::Mean)?;
    let x = g.op(ops::SCALE, [x], Scale { factor: (hidden as f32).sqrt(), cap: None })?;
    if !config.flag("standardize")? {
        return Ok(x);
    }
    let [bias, gain] =
        ["std_bias", "std_scale"].map(|name| g.declare(w.at(name).vector(hidden).with_role(Role::Buffer)));
    g.op(ops::STANDARDIZE, [x], Standardize { bias, gain })
}

fn embed(g: &mut Graph, config: &Config, patches: Value, w: &Weights) -> Result<Value> {
    let (hidden, places) = (config.width("hidden_size")?, config.width("position_embedding_size")?);
    let x = linear(g, patches, w.at("input_proj"), hidden, false)?;
    let table = w.at("position_embedding_table").tensor(&[2, places, hidden]);
    let by_column = Derived::GridIds { first: 0, per_row: 0, per_column: 1, count: places };
    let by_row = Derived::GridIds { first: places, per_row: 1, per_column: 0, count: 2 * places };
    add_positions(g, x, Declared::matrix(2 * places, hidden, table), [by_column, by_row])
}

struct Layer {
    norm: Norm,
    attention: Attention,
    /// The first half of each head turns with the column, and the second half with the row.
    rotaries: [Rotary; 2],
    mlp: Mlp,
    /// Whether each projection's input and output are held within bounds that were found in training.
    clips: bool,
}

impl Layer {
    fn new(config: &Config) -> Result<Self> {
        let attention = Attention { scale: 1.0, ..Attention::without_rope(config)? };
        let head_dim = attention.head_dim;
        let frequencies = Rotary::unscaled_frequencies(config, head_dim / 4)?;
        let rotary = |start, axis| {
            Rotary::by_grid(head_dim, start, frequencies.iter().map(|&frequency| (frequency, axis)))
        };
        Ok(Self {
            norm: Norm::new(config)?,
            attention,
            rotaries: [rotary(0, Axis::Column), rotary(head_dim / 2, Axis::Row)],
            mlp: Mlp::sized(
                "mlp",
                config.width("intermediate_size")?,
                Mlp::activation(config, "hidden_activation")?,
            ),
            clips: config.flag("use_clipped_linears")?,
        })
    }

    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let norm = |g: &mut Graph, x, name| self.norm.apply(g, x, layer.at(name));
        let h = norm(g, x, "input_layernorm")?;
        let h = self.attend(g, h, &layer.at(self.attention.name))?;
        let h = norm(g, h, "post_attention_layernorm")?;
        let x = g.op(ops::ADD, [x, h], 1.0)?;

        let h = norm(g, x, "pre_feedforward_layernorm")?;
        let h = self.feed_forward(g, h, &layer.at(self.mlp.name))?;
        let h = norm(g, h, "post_feedforward_layernorm")?;
        g.op(ops::ADD, [x, h], 1.0)
    }

    fn attend(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let Attention { heads, kv_heads, head_dim, .. } = self.attention;
        let q = self.project(g, x, w.at("q_proj"), heads * head_dim)?;
        let k = self.project(g, x, w.at("k_proj"), kv_heads * head_dim)?;
        let v = self.project(g, x, w.at("v_proj"), kv_heads * head_dim)?;
        let normalise_and_rotate = |g: &mut Graph, x, norm| {
            let x = self.norm.per_head(g, x, w.at(norm), head_dim)?;
            self.rotaries.iter().try_fold(x, |x, rotary| rotary.apply(g, x))
        };
        let qkv = [
            normalise_and_rotate(g, q, "q_norm")?,
            normalise_and_rotate(g, k, "k_norm")?,
            self.norm.weightless(g, v, head_dim)?,
        ];
        let results = self.attention.attend_both_ways(g, qkv, None)?;
        self.project(g, results, w.at("o_proj"), g.shape(x).width)
    }

    fn feed_forward(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let gate = self.project(g, x, w.at("gate_proj"), self.mlp.width)?;
        let up = self.project(g, x, w.at("up_proj"), self.mlp.width)?;
        let h = g.op(ops::GATED, [gate, up], self.mlp.activation)?;
        self.project(g, h, w.at("down_proj"), g.shape(x).width)
    }

    fn project(&self, g: &mut Graph, x: Value, module: Weights, rows: usize) -> Result<Value> {
        let x = self.clip(g, x, ["input_min", "input_max"].map(|bound| module.at(bound)))?;
        let x = linear(g, x, module.at("linear"), rows, false)?;
        self.clip(g, x, ["output_min", "output_max"].map(|bound| module.at(bound)))
    }

    fn clip(&self, g: &mut Graph, x: Value, bounds: [Weights; 2]) -> Result<Value> {
        if !self.clips {
            // Some checkpoints have them all the same.
            bounds.into_iter().for_each(|bound| g.ignore(bound));
            return Ok(x);
        }
        let bounds =
            bounds.map(|bound| g.declare(Declared::vector(1, bound.tensor(&[])).with_role(Role::Buffer)));
        g.op(ops::CLAMP, [x], bounds)
    }
}
