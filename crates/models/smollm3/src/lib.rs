//! SmolLM3, which is Llama with no RoPE in some layers.
//!
//! References:
//!
//! - [The Impact of Positional Encoding on Length Generalization in Transformers](https://arxiv.org/abs/2305.19466)
//! - [`modeling_smollm3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/smollm3/modeling_smollm3.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Mlp, Result, per_layer, windows};

inventory::submit! {
    Architecture::new(&["smollm3"], build).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"max_position_embeddings": 32768, "no_rope_layer_interval": 4, "num_key_value_heads": 4,
            "rms_norm_eps": 1e-6, "rope_theta": 2e6, "tie_word_embeddings": true}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let (attention, mlp) = (Attention::new(config)?, Mlp::new(config)?);
    let interval = config.count("no_rope_layer_interval")?;
    // Despite its name, this list has a 1 for each layer that does have RoPE.
    let has_rope = per_layer(config, "no_rope_layers", |index| u8::from((index + 1) % interval > 0))?;
    let slides = config.flag("use_sliding_window")?;
    let windows = windows(config, |index| slides && has_rope[index] == 0)?;

    let mut x = decoder.embed(g)?;
    for (index, layer) in decoder.layers().enumerate() {
        let mut attention = attention.with_window(windows[index]);
        attention.rotary.take_if(|_| has_rope[index] == 0);
        x = decoder.layer(g, x, &layer, &attention, &mlp)?;
    }
    decoder.head(g, x)
}
