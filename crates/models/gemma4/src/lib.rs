//! Gemma 4. Its text layers are Gemma 3's, with larger heads in those that see the whole sequence, and a
//! learned scale on each layer's output. The small models share KV caches between layers and give each layer an input
//! of its own, and 26B-A4B runs experts beside each MLP.
//!
//! References:
//!
//! - [`modeling_gemma4.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/gemma4/modeling_gemma4.py)
//! - [`modeling_gemma4_unified.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/gemma4_unified/modeling_gemma4_unified.py)

mod assistant;
mod attention;
mod feed_forward;
mod per_layer_inputs;
mod vision;

use celer_core::ops::{self, Scale};
use celer_core::{Alias, Architecture, Config, Graph, HeadArchitecture, Role, Value, Weights, inventory};
use celer_layers::{Decoder, Result};

use self::attention::Attentions;
use self::feed_forward::FeedForward;
use self::per_layer_inputs::PerLayerInputs;

/// The defaults that the two model types share, with those in which they differ.
macro_rules! defaults {
    ($own:literal) => {
        concat!(
            r#"{"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 2304,
                "intermediate_size": 9216, "num_attention_heads": 8, "num_hidden_layers": 30,
                "num_key_value_heads": 4, "num_kv_shared_layers": 0, "rms_norm_eps": 1e-6,
                "rope_parameters": {
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
                },
                "tie_word_embeddings": true, "vocab_size": 262144, "#,
            $own,
            "}"
        )
    };
}

const ALIASES: [Alias; 2] = [
    Alias { usual: "hidden_act", own: "hidden_activation" },
    Alias { usual: "num_experts_per_tok", own: "top_k_experts" },
];
const TURN_ENDERS: [&str; 2] = ["<turn|>", "<|tool_response>"];

inventory::submit! {
    Architecture::new(&["gemma4", "gemma4_text"], build)
        .with_aliases(&ALIASES)
        .with_turn_enders(&TURN_ENDERS)
        .with_defaults(defaults!(
            r#""hidden_size_per_layer_input": 256, "max_position_embeddings": 131072, "sliding_window": 512,
                "vocab_size_per_layer_input": 262144"#
        ))
}

inventory::submit! {
    Architecture::new(&["gemma4_unified", "gemma4_unified_text"], build)
        .with_aliases(&ALIASES)
        .with_turn_enders(&TURN_ENDERS)
        .with_defaults(defaults!(
            r#""hidden_size_per_layer_input": 0, "max_position_embeddings": 262144, "sliding_window": 1024"#
        ))
}

inventory::submit!(HeadArchitecture {
    name: "Gemma 4 assistant",
    recognizes: assistant::recognizes,
    section: "text_config",
    defaults: defaults!(
        r#""backbone_hidden_size": 1536, "centroid_intermediate_top_k": 32, "max_position_embeddings": 131072,
            "num_centroids": 2048, "sliding_window": 512"#
    ),
    aliases: &ALIASES,
    build: assistant::build,
});

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mut decoder = Decoder::new(config, w.clone())?;
    decoder.embedding_scale = (decoder.hidden as f32).sqrt();
    let cap = config.maybe("final_logit_softcapping", Config::positive)?;
    decoder.logit_scale = cap.map(|_| Scale { factor: 1.0, cap });
    let attentions = Attentions::new(config)?;

    let x = decoder.embed(g)?;
    let inputs = PerLayerInputs::new(g, config, x, &w.at("model"))?;
    let x = layers(g, x, config, &decoder, attentions, inputs.as_ref())?;
    decoder.head(g, x)
}

/// Takes the residual stream through every layer, and gives its selected rows.
fn layers(
    g: &mut Graph,
    mut x: Value,
    config: &Config,
    decoder: &Decoder,
    mut attentions: Attentions,
    inputs: Option<&PerLayerInputs>,
) -> Result<Value> {
    let norm = &decoder.norm;
    for (index, layer) in decoder.layers().enumerate() {
        decoder.enter_layer(g, x);
        let h = norm.apply(g, x, layer.at("input_layernorm"))?;
        let h = attentions.apply(g, h, index, &layer)?;
        let h = norm.apply(g, h, layer.at("post_attention_layernorm"))?;
        x = g.op(ops::ADD, [x, h], 1.0)?;
        x = decoder.select_if_last(g, x, &layer)?;

        let h = FeedForward::new(config, attentions.shares_cache(index))?.apply(g, x, &layer)?;
        x = g.op(ops::ADD, [x, h], 1.0)?;

        if let Some(inputs) = inputs {
            let input = inputs.of_layer(g, index)?;
            let input = decoder.select_if_last(g, input, &layer)?;
            let h = inputs.apply(g, x, input, &layer)?;
            x = g.op(ops::ADD, [x, h], 1.0)?;
        }
        let scalar = g.declare(layer.at("layer_scalar").vector(1).with_role(Role::Buffer));
        x = g.op(ops::LEARNED_SCALE, [x], scalar)?;
    }
    Ok(x)
}
