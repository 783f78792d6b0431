//! Llama 1 to 3, and Mistral, which is Llama with sliding-window attention. Ministral 3 is Mistral whose queries
//! grow with their position, as its RoPE section says.
//!
//! References:
//!
//! - [LLaMA: Open and Efficient Foundation Language Models](https://arxiv.org/abs/2302.13971)
//! - [The Llama 3 Herd of Models](https://arxiv.org/abs/2407.21783)
//! - [Mistral 7B](https://arxiv.org/abs/2310.06825)
//! - [`modeling_llama.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/llama/modeling_llama.py)
//! - [`modeling_mistral.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/mistral/modeling_mistral.py)
//! - [`modeling_ministral3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/ministral3/modeling_ministral3.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Mlp, Result, windows};

inventory::submit! {
    Architecture::new(&["llama"], |g, config, w| build(g, config, w, false))
        .with_defaults(r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}"#)
        .with_turn_enders(&["<|eot_id|>", "<|eom_id|>"])
}

inventory::submit! {
    Architecture::new(&["mistral"], |g, config, w| build(g, config, w, true)).with_defaults(
        r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-6,
            "rope_theta": 1e4, "sliding_window": 4096}"#,
    )
}

inventory::submit! {
    Architecture::new(&["ministral3"], |g, config, w| build(g, config, w, true)).with_defaults(
        r#"{"head_dim": 128, "max_position_embeddings": 262144, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
                                "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1},
            "rope_theta": 1e6}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights, slides: bool) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = Attention::new(config)?;
    let mlp = Mlp::new(config)?;

    let mut x = decoder.embed(g)?;
    for (layer, window) in decoder.layers().zip(windows(config, |_| slides)?) {
        x = decoder.layer(g, x, &layer, &attention.with_window(window), &mlp)?;
    }
    decoder.head(g, x)
}
