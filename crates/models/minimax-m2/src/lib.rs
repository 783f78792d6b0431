//! MiniMax M2. It is Mixtral with sigmoid routing, a norm across all the heads of the queries and of the keys, and RoPE
//! on part of each head.
//!
//! Reference:
//!
//! - [`modeling_minimax_m2.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/minimax_m2/modeling_minimax_m2.py)

use celer_core::ops::Scoring;
use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Experts, Projection, QkvNorms, Result};

inventory::submit! {
    Architecture::new(&["minimax_m2"], build).with_turn_enders(&["[e~["]).with_defaults(
        r#"{"head_dim": 128, "max_position_embeddings": 196608, "num_experts": 256, "num_experts_per_tok": 8,
            "num_key_value_heads": 8, "rms_norm_eps": 1e-6, "rope_theta": 5e6, "shared_intermediate_size": 0}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    config.only("scoring_func", "sigmoid")?;
    let decoder = Decoder::new(config, w)?;
    let attention = Attention {
        qk_norm: Some(decoder.norm.clone()),
        norms: QkvNorms::ACROSS_HEADS,
        ..Attention::new(&with_rotary_factor(config)?)?
    };
    let mut experts = Experts {
        name: "block_sparse_moe",
        selection_bias: Some("e_score_correction_bias"),
        weights: Projection::numbered,
        ..Experts::new(config, "intermediate_size")?
    };
    experts.route.scoring = Scoring::Sigmoid;

    // transformers renames the mixture as it loads it, and PEFT saves that name.
    g.rename_tensors(&[("mlp", "block_sparse_moe")]);
    let mut x = decoder.embed(g)?;
    for layer in decoder.layers() {
        x = decoder.layer(g, x, &layer, &attention, &experts)?;
    }
    decoder.head(g, x)
}

/// Published configs give the rotated part of a head as a size, rather than as a share.
fn with_rotary_factor(config: &Config) -> Result<Config> {
    match config.maybe("rotary_dim", Config::count)? {
        Some(size) if !config.states("partial_rotary_factor") => {
            Ok(config.with("partial_rotary_factor", size as f64 / config.count("head_dim")? as f64))
        }
        _ => Ok(config.clone()),
    }
}
