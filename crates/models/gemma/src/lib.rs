//! Gemma 1, 2 and 3. All of them scale their embeddings, and their RMSNorm multiplies by `1 + weight`. From
//! Gemma 2 on, each block's output is normalised as well as its input, and some layers use a sliding window.
//! EmbeddingGemma is a Gemma 3 whose tokens see those after them too.
//!
//! References:
//!
//! - [Gemma: Open Models Based on Gemini Research and Technology](https://arxiv.org/abs/2403.08295)
//! - [Gemma 2: Improving Open Language Models at a Practical Size](https://arxiv.org/abs/2408.00118)
//! - [Gemma 3 Technical Report](https://arxiv.org/abs/2503.19786)
//! - [`modeling_gemma.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/gemma/modeling_gemma.py)
//! - [`modeling_gemma2.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/gemma2/modeling_gemma2.py)
//! - [`modeling_gemma3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/gemma3/modeling_gemma3.py)

mod vision;

use celer_core::ops::{Activation, Scale};
use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Mlp, Result, Rotary, windows};

inventory::submit! {
    Architecture::new(&["gemma"], gemma1).with_turn_enders(&["<end_of_turn>"]).with_defaults(
        r#"{"head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": true}"#,
    )
}

inventory::submit! {
    Architecture::new(&["gemma2"], gemma2).with_turn_enders(&["<end_of_turn>"]).with_defaults(
        r#"{"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 8192,
            "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
            "sliding_window": 4096, "tie_word_embeddings": true}"#,
    )
}

inventory::submit! {
    Architecture::new(&["gemma3", "gemma3_text"], gemma3).encoder_if(is_bidirectional).with_turn_enders(&["<end_of_turn>"]).with_defaults(
        r#"{"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 2304,
            "intermediate_size": 9216, "max_position_embeddings": 131072, "num_attention_heads": 8,
            "num_hidden_layers": 26, "num_key_value_heads": 4, "query_pre_attn_scalar": 256,
            "rms_norm_eps": 1e-6, "rope_local_base_freq": 1e4, "rope_theta": 1e6, "sliding_window": 4096,
            "sliding_window_pattern": 6, "tie_word_embeddings": true, "vocab_size": 262208}"#,
    )
}

fn gemma1(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let (decoder, attention, mut mlp) = (decoder(config, w)?, Attention::new(config)?, Mlp::new(config)?);
    // The first configs say `gelu`, but mean its tanh approximation.
    if mlp.activation == Activation::Gelu {
        mlp.activation = Activation::GeluTanh;
    }
    let mut x = decoder.embed(g)?;
    for layer in decoder.layers() {
        x = decoder.layer(g, x, &layer, &attention, &mlp)?;
    }
    decoder.head(g, x)
}

fn gemma2(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let cap = config.maybe("attn_logit_softcapping", Config::positive)?;
    let attention = Attention { cap, ..Attention::new(config)? };
    sandwiched(g, config, decoder(config, w)?, attention, 2)
}

fn is_bidirectional(config: &Config) -> bool {
    config.flag("use_bidirectional_attention").unwrap_or(false)
}

fn gemma3(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let bidirectional = is_bidirectional(config);
    // The decoder refuses that setting, since most families would not heed it.
    let config =
        &if bidirectional { config.with("use_bidirectional_attention", false) } else { config.clone() };
    let decoder = decoder(config, w)?;
    let mut attention =
        Attention { bidirectional, qk_norm: Some(decoder.norm.clone()), ..Attention::new(config)? };
    attention.local_rotary = Some(Rotary::local(config, attention.head_dim, "rope_local_base_freq")?);
    sandwiched(g, config, decoder, attention, config.count("sliding_window_pattern")?)
}

fn decoder(config: &Config, w: Weights) -> Result<Decoder> {
    let mut decoder = Decoder::new(config, w)?;
    decoder.norm.offset = 1.0;
    decoder.embedding_scale = (decoder.hidden as f32).sqrt();
    let cap = config.maybe("final_logit_softcapping", Config::positive)?;
    decoder.logit_scale = cap.map(|_| Scale { factor: 1.0, cap });
    Ok(decoder)
}

/// Layers with a norm before and after each block. The last layer of every `period` has full attention.
fn sandwiched(
    g: &mut Graph,
    config: &Config,
    decoder: Decoder,
    mut attention: Attention,
    period: usize,
) -> Result<Value> {
    attention.scale = config.positive("query_pre_attn_scalar")?.sqrt().recip();
    let mlp =
        Mlp::sized("mlp", config.width("intermediate_size")?, Mlp::activation(config, "hidden_activation")?);

    let mut x = decoder.embed(g)?;
    for (layer, window) in decoder.layers().zip(windows(config, |index| (index + 1) % period > 0)?) {
        x = decoder.sandwich_layer(g, x, &layer, [&attention.with_window(window), &mlp], &decoder.norm)?;
    }
    decoder.head(g, x)
}
