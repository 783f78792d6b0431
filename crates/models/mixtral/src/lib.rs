//! Mixtral, which is Mistral with a mixture of experts in place of each MLP.
//!
//! References:
//!
//! - [Mixtral of Experts](https://arxiv.org/abs/2401.04088)
//! - [`modeling_mixtral.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/mixtral/modeling_mixtral.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Experts, Projection, Result, windows};

inventory::submit! {
    Architecture::new(&["mixtral"], build).with_defaults(
        r#"{"max_position_embeddings": 131072, "num_experts": 8, "num_experts_per_tok": 2,
            "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = Attention::new(config)?;
    let experts = Experts {
        name: "block_sparse_moe",
        weights: Projection::numbered,
        ..Experts::new(config, "intermediate_size")?
    };

    // transformers renames the mixture as it loads it, and PEFT saves that name.
    g.rename_tensors(&[("mlp", "block_sparse_moe")]);
    let mut x = decoder.embed(g)?;
    for (layer, window) in decoder.layers().zip(windows(config, |_| true)?) {
        x = decoder.layer(g, x, &layer, &attention.with_window(window), &experts)?;
    }
    decoder.head(g, x)
}
