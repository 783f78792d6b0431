//! ModernBERT, a pre-norm encoder with RoPE and GeGLU, in which most layers attend only within a window.
//!
//! References:
//!
//! - [Smarter, Better, Faster, Longer](https://arxiv.org/abs/2412.13663)
//! - [`modeling_modernbert.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/modernbert/modeling_modernbert.py)

use celer_core::{Alias, Architecture, Config, Graph, Pooling, Readout, Value, Weights, inventory, ops};
use celer_layers::{
    Attention, Block, Embeddings, LayerNorm, Mlp, Qkv, Result, Rotary, linear, score, windows,
};

inventory::submit! {
    Architecture::new(&["modernbert"], build).encoder().with_aliases(&ALIASES).with_defaults(
        r#"{"classifier_activation": "gelu", "classifier_pooling": "cls", "global_attn_every_n_layers": 3,
            "global_rope_theta": 160000, "hidden_activation": "gelu", "local_attention": 128,
            "local_rope_theta": 10000, "max_position_embeddings": 8192, "norm_eps": 1e-5}"#,
    )
}

const ALIASES: [Alias; 2] = [
    Alias { usual: "rope_theta", own: "global_rope_theta" },
    Alias { usual: "sliding_window", own: "local_attention" },
];

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let norm = LayerNorm { bias: config.flag("norm_bias")?, ..LayerNorm::read(config, "norm_eps")? };
    let mut attention = Attention {
        name: "attn",
        bidirectional: true,
        qkv: Qkv::Fused,
        fused_name: "Wqkv",
        out_name: "Wo",
        ..Attention::new(config)?
    };
    attention.local_rotary = Some(Rotary::local(config, attention.head_dim, "local_rope_theta")?);
    let mlp = Mlp {
        bias: config.flag("mlp_bias")?,
        weights: |each| each.fused("Wi", "Wo"),
        ..Mlp::sized("mlp", config.width("intermediate_size")?, Mlp::activation(config, "hidden_activation")?)
    };
    let period = config.count("global_attn_every_n_layers")?;
    let windows = windows(config, |index| !index.is_multiple_of(period))?;

    let embeddings = Embeddings::of_tokens(g, config, w.at("model.embeddings.tok_embeddings"))?;
    let start = norm.apply_to_stream(g, embeddings.sum, w.at("model.embeddings.norm"))?;
    let mut x = start.exact;
    for (index, (layer, window)) in w.at("model.layers").each().zip(windows).enumerate() {
        // The embeddings have just been normalised, so the first layer has no norm of its own.
        let h = if index == 0 { start.input } else { norm.apply(g, x, layer.at("attn_norm"))? };
        let h = attention.with_window(window).apply(g, h, &layer)?;
        x = g.op(ops::ADD, [x, h], 1.0)?;
        let h = norm.apply(g, x, layer.at("mlp_norm"))?;
        let h = mlp.apply(g, h, &layer)?;
        x = g.op(ops::ADD, [x, h], 1.0)?;
    }
    let x = norm.apply_to_stream(g, x, w.at("model.final_norm"))?.exact;

    ["classifier", "decoder", "head"].iter().for_each(|head| g.ignore(w.at(head)));
    if g.readout == Readout::Score { classify(g, config, &w, x, norm) } else { Ok(x) }
}

fn classify(g: &mut Graph, config: &Config, w: &Weights, x: Value, norm: LayerNorm) -> Result<Value> {
    let pooling = match config.get::<String>("classifier_pooling")?.as_str() {
        "cls" => Pooling::First,
        "mean" => Pooling::Mean,
        _ => return Err(config.invalid("classifier_pooling", "cls or mean")),
    };
    let pooled = g.pool(x, pooling)?;
    let h = linear(g, pooled, w.at("head.dense"), g.shape(x).width, config.flag("classifier_bias")?)?;
    let h = g.op(ops::GATED, [h, h], Mlp::self_gate(config, "classifier_activation")?)?;
    let h = norm.apply(g, h, w.at("head.norm"))?;
    score(g, h, w.at("classifier"), true)
}
