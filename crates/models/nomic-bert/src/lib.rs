//! Nomic BERT, which is BERT with RoPE in place of learned positions, with SwiGLU and with no biases.
//!
//! References:
//!
//! - [Nomic Embed](https://arxiv.org/abs/2402.01613)
//! - [`modeling_nomic_bert.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/nomic_bert/modeling_nomic_bert.py)

use celer_core::{Alias, Architecture, Config, Graph, Origin, Readout, Value, Weights, inventory};
use celer_layers::{Attention, Embeddings, LayerNorm, Mlp, MlpProjection, Qkv, Result, first_token_head};

inventory::submit! {
    Architecture::new(&["nomic_bert"], build).encoder().with_aliases(&ALIASES).with_defaults(
        r#"{"hidden_act": "silu", "layer_norm_eps": 1e-12, "max_position_embeddings": 2048, "rope_theta": 1000,
            "type_vocab_size": 2}"#,
    )
}

/// The models were published with the names of GPT-2's config.
const ALIASES: [Alias; 8] = [
    Alias { usual: "hidden_size", own: "n_embd" },
    Alias { usual: "intermediate_size", own: "n_inner" },
    Alias { usual: "layer_norm_eps", own: "layer_norm_epsilon" },
    Alias { usual: "max_position_embeddings", own: "max_trained_positions" },
    Alias { usual: "num_attention_heads", own: "n_head" },
    Alias { usual: "num_hidden_layers", own: "n_layer" },
    Alias { usual: "partial_rotary_factor", own: "rotary_emb_fraction" },
    Alias { usual: "rope_theta", own: "rotary_emb_base" },
];

/// Switches of the makers' own code, which no published embedding model turns on.
const UNSUPPORTED: [&str; 8] = [
    "causal",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "parallel_block",
    "prenorm",
    "qkv_proj_bias",
    "rotary_emb_interleaved",
    "use_rms_norm",
];

const RENAMES: [(&str, &str); 4] = [
    ("nomic_bert.emb_ln", "emb_ln"),
    ("nomic_bert.embeddings", "embeddings"),
    ("nomic_bert.encoder", "encoder"),
    ("nomic_bert.pooler", "pooler"),
];

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    UNSUPPORTED.iter().try_for_each(|key| config.only(key, false))?;
    config.only("activation_function", "swiglu")?;
    config.only("moe_every_n_layers", 0)?;
    g.rename_tensors(&RENAMES);

    let norm = LayerNorm::read(config, "layer_norm_eps")?;
    let attention = Attention {
        name: "attn",
        bidirectional: true,
        qkv: Qkv::Fused,
        fused_name: "Wqkv",
        out_name: "out_proj",
        ..Attention::new(&without_dynamic_rope(g, config)?)?
    };
    let mlp = Mlp { weights: mlp_weights, ..Mlp::new(config)? };

    let x = Embeddings::of_tokens(g, config, w.at("embeddings.word_embeddings"))?;
    let x = x.plus_token_types(g, config, w.at("embeddings.token_type_embeddings"))?;
    let mut x = norm.apply_to_stream(g, x.sum, w.at("emb_ln"))?;
    for layer in w.at("encoder.layers").each().take(config.count("num_hidden_layers")?) {
        x = norm.add_block(g, x, &layer, &attention, "norm1")?;
        x = norm.add_block(g, x, &layer, &mlp, "norm2")?;
    }

    ["classifier", "cls", "pooler"].iter().for_each(|head| g.ignore(w.at(head)));
    match g.readout {
        Readout::Score => first_token_head(g, x.exact, w.at("pooler.dense"), w.at("classifier")),
        _ => Ok(x.exact),
    }
}

/// Dynamic scaling leaves RoPE as it is up to the trained length. Past that, a text's vector would depend on the longest
/// text in its batch, so the model stops there.
fn without_dynamic_rope(g: &mut Graph, config: &Config) -> Result<Config> {
    let mut plain = config.clone();
    let mut is_dynamic = config.states("rotary_scaling_factor");
    if let Some(rope) = config.section("rope_parameters")?
        && rope.optional::<String>("rope_type")?.is_some_and(|kind| kind == "dynamic")
    {
        is_dynamic = true;
        let theta = rope.maybe("rope_theta", Config::positive)?.unwrap_or(config.positive("rope_theta")?);
        plain = config.with("rope_parameters", None::<bool>).with("rope_theta", theta);
    }
    if is_dynamic {
        g.limit_length(config.length("max_position_embeddings")?);
    }
    Ok(plain)
}

fn mlp_weights(each: &MlpProjection) -> Origin {
    each.within(each.module.at(each.half.map_or("fc2", |half| ["fc12", "fc11"][half])))
}
