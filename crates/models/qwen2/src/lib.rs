//! Qwen2 and Qwen2.5, which are Llama with biases on the query, key and value projections.
//!
//! References:
//!
//! - [Qwen2 Technical Report](https://arxiv.org/abs/2407.10671)
//! - [`modeling_qwen2.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen2/modeling_qwen2.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Mlp, Result, windows};

inventory::submit! {
    Architecture::new(&["qwen2"], build).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"max_position_embeddings": 32768, "max_window_layers": 28, "rms_norm_eps": 1e-6,
            "rope_theta": 1e4, "sliding_window": 4096}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = Attention { qkv_bias: true, out_bias: false, ..Attention::new(config)? };
    let mlp = Mlp::new(config)?;
    let slides = config.flag("use_sliding_window")?;
    let first_sliding: usize = config.get("max_window_layers")?;

    let mut x = decoder.embed(g)?;
    for (layer, window) in decoder.layers().zip(windows(config, |index| slides && index >= first_sliding)?) {
        x = decoder.layer(g, x, &layer, &attention.with_window(window), &mlp)?;
    }
    decoder.head(g, x)
}
