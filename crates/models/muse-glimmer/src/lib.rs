//! Muse Glimmer's text model. Its layers are Gemma 2's, with gated attention, weightless norms on the embeddings, the
//! queries and the keys, and no RoPE in the layers that see the whole sequence.
//!
//! Reference:
//!
//! - [`modeling_muse_glimmer.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/muse_glimmer/modeling_muse_glimmer.py)

use celer_core::ops::Scale;
use celer_core::{Alias, Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Mlp, Norm, Qkv, QkvNorms, Result, per_layer, windows};

inventory::submit! {
    Architecture::new(&["muse_glimmer", "muse_glimmer_text"], build)
        .with_turn_enders(&["<|eot|>"])
        .with_aliases(&[Alias { usual: "hidden_act", own: "hidden_activation" }])
        .with_defaults(
            r#"{"final_logit_softcapping": 20.0, "head_dim": 128, "hidden_size": 6656, "intermediate_size": 19968,
                "max_position_embeddings": 131072, "num_attention_heads": 32, "num_hidden_layers": 52,
                "num_key_value_heads": 2, "output_multiplier": 0.19611613513818404, "post_norm_eps": 1e-8,
                "qk_scale_factor": 3.87, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "sliding_window": 2048,
                "vocab_size": 202048}"#,
        )
}

/// Unless the config lists them, the full layers are this far apart, counting back from the last.
const PERIOD: usize = 4;

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mut decoder = Decoder::new(config, w)?;
    let cap = config.maybe("final_logit_softcapping", Config::positive)?;
    decoder.logit_scale = Some(Scale { factor: config.positive("output_multiplier")?, cap });
    // The norms of the blocks multiply by `1 + weight`, but the one before the head does not.
    let mut blocks = decoder.clone();
    blocks.norm.offset = 1.0;
    let post_norm = Norm { offset: 1.0, ..Norm::read(config, "post_norm_eps")? };

    let usual = Attention::new(config)?;
    let attention = Attention {
        scale: usual.scale * config.positive("qk_scale_factor")?,
        qkv: Qkv::SeparateGate,
        qk_norm: Some(decoder.norm.clone()),
        norms: QkvNorms { modules: None, ..QkvNorms::PER_HEAD },
        ..usual
    };
    let mlp = Mlp::new(config)?;
    let is_local = |index: usize| !(decoder.depth - 1 - index).is_multiple_of(PERIOD);
    let windows = windows(config, is_local)?;
    // Each of these only says whether its layer has RoPE.
    let thetas = per_layer(config, "layer_rope_theta", |index| f32::from(is_local(index)))?;

    let x = decoder.embed(g)?;
    let mut x = decoder.norm.weightless(g, x, decoder.hidden)?;
    for (index, layer) in decoder.layers().enumerate() {
        let mut attention = attention.with_window(windows[index]);
        attention.rotary.take_if(|_| thetas[index] == 0.0);
        x = blocks.sandwich_layer(g, x, &layer, [&attention, &mlp], &post_norm)?;
    }
    decoder.head(g, x)
}
