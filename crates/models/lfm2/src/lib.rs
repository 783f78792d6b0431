//! LFM2 and LFM2.5, dense and with experts. Most layers have a short gated convolution in place of attention.
//!
//! References:
//!
//! - [LFM2 Technical Report](https://arxiv.org/abs/2511.23404)
//! - [`modeling_lfm2.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/lfm2/modeling_lfm2.py)
//! - [`modeling_lfm2_moe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/lfm2_moe/modeling_lfm2_moe.py)

use celer_core::ops::{self, Activation, Route, Scoring};
use celer_core::{Alias, Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{
    Attention, Block, Convolution, Decoder, Experts, Mlp, MlpProjection, Projection, QkvNorms, Result,
    layer_types, linear, linear_part,
};

const NORM_EPS: Alias = Alias { usual: "rms_norm_eps", own: "norm_eps" };
const TIED: Alias = Alias { usual: "tie_word_embeddings", own: "tie_embedding" };

inventory::submit! {
    Architecture::new(&["lfm2"], dense)
        .with_turn_enders(&["<|im_end|>"])
        .with_aliases(&[NORM_EPS, TIED, Alias { usual: "intermediate_size", own: "block_ff_dim" }])
        .with_defaults(
            r#"{"block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
                "conv_L_cache": 3, "conv_bias": false, "max_position_embeddings": 128000, "norm_eps": 1e-5,
                "num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": true}"#,
        )
}

inventory::submit! {
    Architecture::new(&["lfm2_moe"], with_experts)
        .with_turn_enders(&["<|im_end|>"])
        .with_aliases(&[NORM_EPS, TIED])
        .with_defaults(
            r#"{"conv_L_cache": 3, "conv_bias": false, "max_position_embeddings": 128000, "norm_eps": 1e-5,
                "norm_topk_prob": true, "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4,
                "num_key_value_heads": 8, "rope_theta": 1e6, "routed_scaling_factor": 1.0,
                "tie_word_embeddings": true, "use_expert_bias": true}"#,
        )
}

const FEED_FORWARD: &str = "feed_forward";

fn dense(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mlp = Mlp::sized(FEED_FORWARD, adjusted_width(config)?, Activation::Silu);
    let mlp = Mlp { weights: MlpProjection::numbered, ..mlp };
    build(g, config, w, |_| &mlp)
}

/// The config gives the width that an MLP without a gate would have.
fn adjusted_width(config: &Config) -> Result<usize> {
    let stated = config.width("intermediate_size")?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? else {
        return Ok(2 * stated / 3);
    };
    let width = (multiplier * (2 * stated / 3) as f64) as usize;
    let width = config.with("intermediate_size", width).width("intermediate_size")?;
    Ok(width.next_multiple_of(config.width("block_multiple_of")?))
}

fn with_experts(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mlp = Mlp::sized(FEED_FORWARD, config.width("intermediate_size")?, Activation::Silu);
    let mlp = Mlp { weights: |each| each.usual().or(each.numbered()), ..mlp };
    let usual = Experts::new(config, "moe_intermediate_size")?;
    let experts = Experts {
        name: FEED_FORWARD,
        route: Route {
            scoring: Scoring::Sigmoid,
            normalize: config.flag("norm_topk_prob")?,
            epsilon: 1e-6,
            scale: config.positive("routed_scaling_factor")?,
            ..usual.route
        },
        selection_bias: config.flag("use_expert_bias")?.then_some("expert_bias"),
        weights: Projection::numbered,
        ..usual
    };
    let dense_layers: usize = config.get("num_dense_layers")?;
    build(g, config, w, |index| if index < dense_layers { &mlp } else { &experts })
}

fn build<'a>(
    g: &mut Graph,
    config: &Config,
    w: Weights,
    mlp_of: impl Fn(usize) -> &'a dyn Block,
) -> Result<Value> {
    let mut decoder = Decoder::new(config, w)?;
    decoder.block_norms = ["operator_norm", "ffn_norm"];
    decoder.final_norm = "model.embedding_norm";
    let attention = Attention {
        out_name: "out_proj",
        qk_norm: Some(decoder.norm.clone()),
        norms: QkvNorms { modules: Some(["q_layernorm", "k_layernorm"]), ..QkvNorms::PER_HEAD },
        ..Attention::new(config)?
    };
    let conv = ShortConv(Convolution {
        taps: config.count("conv_L_cache")?,
        bias: config.flag("conv_bias")?,
        silu: false,
    });
    let attending: Option<Vec<usize>> = config.optional("full_attn_idxs")?;
    let convolves =
        layer_types(config, "conv", |index| attending.as_ref().is_some_and(|list| !list.contains(&index)))?;

    let mut x = decoder.embed(g)?;
    for (index, layer) in decoder.layers().enumerate() {
        x = decoder.layer(g, x, &layer, if convolves[index] { &conv } else { &attention }, mlp_of(index))?;
    }
    decoder.head(g, x)
}

/// `C * conv(B * x)`, where all three are projections of the input.
struct ShortConv(Convolution);

impl Block for ShortConv {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let (w, hidden, bias) = (layer.at("conv"), g.shape(x).width, self.0.bias);
        let mut third = |index: usize| {
            linear_part(
                g,
                x,
                w.at("in_proj"),
                3 * hidden,
                bias,
                (index * hidden..(index + 1) * hidden, 3 * hidden),
            )
        };
        let (b, c, x) = (third(0)?, third(1)?, third(2)?);
        let h = g.op(ops::GATED, [b, x], Activation::Identity)?;
        let h = self.0.apply(g, h, w.at("conv"))?;
        let h = g.op(ops::GATED, [c, h], Activation::Identity)?;
        linear(g, h, w.at("out_proj"), hidden, bias)
    }
}
