//! Granite 4, whose layers have Mamba-2 or attention, and then a shared MLP with or without experts beside it.

use celer_core::{Architecture, Config, Graph, Origin, Value, Weights, inventory, ops};
use celer_layers::{
    Attention, Block, Convolution, Experts, Mamba2, Mlp, MlpProjection, Norm, Result, layer_types,
};

inventory::submit! {
    Architecture::new(&["granitemoehybrid"], build).with_defaults(
        r#"{"attention_multiplier": 1.0, "embedding_multiplier": 1.0, "logits_scaling": 1.0,
            "mamba_conv_bias": true, "mamba_d_conv": 4, "mamba_d_state": 256, "mamba_expand": 2,
            "mamba_n_groups": 1, "mamba_n_heads": 128, "mamba_proj_bias": false, "max_position_embeddings": 2048,
            "num_experts": 8, "num_experts_per_tok": 2, "position_embedding_type": "nope",
            "residual_multiplier": 1.0, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "shared_intermediate_size": 1024}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = crate::decoder(config, w)?;
    let attention = match config.get::<String>("position_embedding_type")?.as_str() {
        "rope" => Attention::new(config)?,
        _ => Attention::without_rope(config)?,
    };
    let attention = Attention { scale: config.positive("attention_multiplier")?, ..attention };
    let (mamba, feed_forward) = (mamba(config)?, FeedForward::new(config)?);

    g.rename_tensors(crate::RENAMES);
    let mut x = decoder.embed(g)?;
    for (layer, recurrent) in decoder.layers().zip(layer_types(config, "linear_attention", |_| true)?) {
        x = decoder.layer(g, x, &layer, if recurrent { &mamba } else { &attention }, &feed_forward)?;
    }
    decoder.head(g, x)
}

fn mamba(config: &Config) -> Result<Mamba2> {
    config.only("hidden_act", "silu")?;
    let heads = config.count("mamba_n_heads")?;
    let width = config.count("mamba_expand")? * config.width("hidden_size")?;
    if !width.is_multiple_of(heads) {
        return Err(config.invalid("mamba_n_heads", "a divisor of `mamba_expand` times `hidden_size`"));
    }
    Ok(Mamba2 {
        name: "mamba",
        heads,
        head_dim: width / heads,
        groups: config.count("mamba_n_groups")?,
        state_dim: config.count("mamba_d_state")?,
        conv: Convolution {
            taps: config.count("mamba_d_conv")?,
            bias: config.flag("mamba_conv_bias")?,
            silu: true,
        },
        bias: config.flag("mamba_proj_bias")?,
        step_limits: Mamba2::step_limits(config)?,
        norm: Norm::new(config)?,
    })
}

struct FeedForward {
    shared: Mlp,
    experts: Option<Experts>,
}

impl FeedForward {
    fn new(config: &Config) -> Result<Self> {
        let width = config.width("shared_intermediate_size")?;
        let shared = Mlp::sized("shared_mlp", width, Mlp::activation(config, "hidden_act")?);
        Ok(match config.optional("num_local_experts")? {
            Some(0) => Self { shared: Mlp { weights: alone, ..shared }, experts: None },
            _ => Self { shared: Mlp { weights: fused, ..shared }, experts: Some(crate::experts(config)?) },
        })
    }
}

impl Block for FeedForward {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let Some(experts) = &self.experts else { return self.shared.apply(g, x, layer) };
        let inputs = [experts.apply(g, x, layer)?, self.shared.apply(g, x, layer)?];
        g.op(ops::ADD, inputs, 1.0)
    }
}

fn fused(each: &MlpProjection) -> Origin {
    each.fused("input_linear", "output_linear")
}

/// MLX gives the shared MLP the usual names where it has no experts beside it.
fn alone(each: &MlpProjection) -> Origin {
    each.within(each.layer.at("mlp").at(each.name)).or(fused(each))
}
