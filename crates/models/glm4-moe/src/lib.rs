//! GLM-4.5 and its successors. All but the first few layers have DeepSeek V3's mixture of experts. GLM-4.5's RoPE
//! rotates only half of each head, and GLM-4.7-Flash has latent attention instead.
//!
//! References:
//!
//! - [GLM-4.5: Agentic, Reasoning, and Coding (ARC) Foundation Models](https://arxiv.org/abs/2508.06471)
//! - [`modeling_glm4_moe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/glm4_moe/modeling_glm4_moe.py)
//! - [`modeling_glm4_moe_lite.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/glm4_moe_lite/modeling_glm4_moe_lite.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Experts, LatentAttention, Mlp, Mtp, Result, sparse_layers};

const TURN_ENDERS: [&str; 2] = ["<|user|>", "<|observation|>"];

inventory::submit! {
    Architecture::new(&["glm4_moe"], build).with_turn_enders(&TURN_ENDERS).with_own_head(own_head).with_defaults(
        r#"{"first_k_dense_replace": 1, "max_position_embeddings": 131072, "n_group": 1,
            "n_shared_experts": 1, "norm_topk_prob": true, "num_experts": 128, "num_experts_per_tok": 8,
            "num_key_value_heads": 8, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
            "routed_scaling_factor": 1.0, "topk_group": 1, "use_qk_norm": false}"#,
    )
}

inventory::submit! {
    Architecture::new(&["glm4_moe_lite"], build_lite).with_turn_enders(&TURN_ENDERS).with_own_head(own_head).with_defaults(
        r#"{"kv_lora_rank": 512, "max_position_embeddings": 202752, "n_group": 1, "n_shared_experts": 1,
            "norm_topk_prob": true, "num_experts": 64, "num_experts_per_tok": 4, "q_lora_rank": 768,
            "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-5, "rope_interleave": true,
            "rope_theta": 1e4, "routed_scaling_factor": 1.8, "topk_group": 1, "v_head_dim": 256}"#,
    )
}

fn own_head(config: &Config) -> Result<Option<Weights>> {
    Mtp::root(Mtp::after_last_layer(config))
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
    decoder.head_with_mtp(g, x, Mtp::after_last_layer(config)?, [&attention, &experts])
}

fn build_lite(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = LatentAttention::new(config)?;
    let (mlp, experts) = (Mlp::new(config)?, Experts::balanced(config)?);
    let dense_layers = config.optional("first_k_dense_replace")?.unwrap_or(1);

    let mut x = decoder.embed(g)?;
    for (layer, sparse) in decoder.layers().zip(sparse_layers(config, dense_layers)?) {
        x = decoder.layer(g, x, &layer, &attention, if sparse { &experts } else { &mlp })?;
    }
    decoder.head_with_mtp(g, x, Mtp::after_last_layer(config)?, [&attention, &experts])
}
