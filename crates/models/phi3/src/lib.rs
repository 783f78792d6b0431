//! Phi-3 and Phi-4, which are Llama with fused `qkv_proj` and `gate_up_proj` tensors.
//!
//! References:
//!
//! - [Phi-3 Technical Report](https://arxiv.org/abs/2404.14219)
//! - [Phi-4 Technical Report](https://arxiv.org/abs/2412.08905)
//! - [`modeling_phi3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/phi3/modeling_phi3.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Mlp, Qkv, Result, windows};

inventory::submit! {
    Architecture::new(&["phi3"], build).with_turn_enders(&["<|end|>"]).with_defaults(
        r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "rope_theta": 1e4}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = Attention { qkv: Qkv::Fused, ..Attention::new(config)? };
    let mlp = Mlp { weights: |each| each.fused("gate_up_proj", "down_proj"), ..Mlp::new(config)? };

    let mut x = decoder.embed(g)?;
    for (layer, window) in decoder.layers().zip(windows(config, |_| true)?) {
        x = decoder.layer(g, x, &layer, &attention.with_window(window), &mlp)?;
    }
    decoder.head(g, x)
}
