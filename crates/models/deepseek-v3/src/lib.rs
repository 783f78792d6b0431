//! DeepSeek V3 and R1. They use multi-head latent attention (MLA), and all but the first few layers have a
//! mixture of experts.
//!
//! References:
//!
//! - [DeepSeek-V3 Technical Report](https://arxiv.org/abs/2412.19437)
//! - [DeepSeek-V2](https://arxiv.org/abs/2405.04434), which introduced MLA
//! - [`modeling_deepseek_v3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/deepseek_v3/modeling_deepseek_v3.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Decoder, Experts, LatentAttention, Mlp, Mtp, Result};

inventory::submit! {
    Architecture::new(&["deepseek_v3"], build).with_own_head(own_head).with_defaults(
        r#"{"first_k_dense_replace": 3, "kv_lora_rank": 512, "max_position_embeddings": 4096, "n_group": 8,
            "n_shared_experts": 1, "norm_topk_prob": true, "num_experts": 256, "num_experts_per_tok": 8,
            "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-6,
            "rope_interleave": true, "rope_theta": 1e4, "routed_scaling_factor": 2.5, "topk_group": 4,
            "v_head_dim": 128}"#,
    )
}

fn own_head(config: &Config) -> Result<Option<Weights>> {
    Mtp::root(Mtp::after_last_layer(config))
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = LatentAttention::new(config)?;
    let (mlp, experts) = (Mlp::new(config)?, Experts::balanced(config)?);
    let dense_layers: usize = config.get("first_k_dense_replace")?;

    let mut x = decoder.embed(g)?;
    for (index, layer) in decoder.layers().enumerate() {
        x = decoder.layer(g, x, &layer, &attention, if index < dense_layers { &mlp } else { &experts })?;
    }
    decoder.head_with_mtp(g, x, Mtp::after_last_layer(config)?, [&attention, &experts])
}
