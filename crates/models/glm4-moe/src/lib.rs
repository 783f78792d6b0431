//! GLM-4.5. Its RoPE rotates only half of each head, and all but the first few layers have DeepSeek V3's
//! mixture of experts.
//!
//! References:
//!
//! - [GLM-4.5: Agentic, Reasoning, and Coding (ARC) Foundation Models](https://arxiv.org/abs/2508.06471)
//! - [`modeling_glm4_moe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/glm4_moe/modeling_glm4_moe.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Experts, Mlp, Result};

inventory::submit! {
    Architecture::new(&["glm4_moe"], build).with_turn_enders(&["<|user|>", "<|observation|>"]).with_defaults(
        r#"{"first_k_dense_replace": 1, "max_position_embeddings": 131072, "n_group": 1,
            "n_shared_experts": 1, "norm_topk_prob": true, "num_experts": 128, "num_experts_per_tok": 8,
            "num_key_value_heads": 8, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
            "routed_scaling_factor": 1.0, "topk_group": 1, "use_qk_norm": false}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let qk_norm = config.flag("use_qk_norm")?.then(|| decoder.norm.clone());
    let attention = Attention { qk_norm, out_bias: false, ..Attention::new(config)? };
    let (mlp, experts) = (Mlp::new(config)?, Experts::balanced(config)?);
    let dense_layers: usize = config.get("first_k_dense_replace")?;

    let mut x = decoder.embed(g)?;
    for (index, layer) in decoder.layers().enumerate() {
        x = decoder.layer(g, x, &layer, &attention, if index < dense_layers { &mlp } else { &experts })?;
    }
    decoder.head(g, x)
}
