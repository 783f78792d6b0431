//! gpt-oss. It has attention sinks, a sliding window in every other layer, and experts with biases and a
//! clamped SwiGLU.
//!
//! References:
//!
//! - [gpt-oss-120b & gpt-oss-20b Model Card](https://arxiv.org/abs/2508.10925)
//! - [`modeling_gpt_oss.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/gpt_oss/modeling_gpt_oss.py)

use celer_core::ops::Activation;
use celer_core::{Architecture, Config, Graph, Origin, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Experts, Projection, Result, windows};

inventory::submit! {
    Architecture::new(&["gpt_oss"], build).with_turn_enders(&["<|return|>", "<|call|>"]).with_defaults(
        r#"{"attention_bias": true, "head_dim": 64, "max_position_embeddings": 131072, "num_experts": 128,
            "num_experts_per_tok": 4, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 150000.0,
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
                                "truncate": false},
            "sliding_window": 128, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = Attention { sinks: true, ..Attention::new(config)? };
    let (alpha, limit) = (config.positive("swiglu_alpha")?, config.positive("swiglu_limit")?);
    let experts = Experts {
        router: "router",
        activation: Activation::ClampedSilu { alpha, limit },
        weights,
        biases: Some(biases),
        ..Experts::new(config, "intermediate_size")?
    };

    let mut x = decoder.embed(g)?;
    for (layer, window) in decoder.layers().zip(windows(config, |index| index % 2 == 0)?) {
        x = decoder.layer(g, x, &layer, &attention.with_window(window), &experts)?;
    }
    decoder.head(g, x)
}

/// MLX has a module for each projection. OpenAI's checkpoints have `_blocks` tensors, and transformers saves
/// the same weights transposed.
fn weights(each: &Projection) -> Origin {
    let (w, [count, _, cols]) = (each.module.at("experts"), each.shape);
    let mlx = w.at(each.name).weight(&each.shape);
    mlx.or(woven(each, |name, rows| w.at(format_args!("{name}_blocks")).tensor(&[count, rows, cols])))
        .or(woven(each, |name, rows| w.at(name).tensor(&[count, cols, rows]).transposed(rows)))
}

fn biases(each: &Projection) -> Origin {
    let (w, [count, rows, _]) = (each.module.at("experts"), each.shape);
    let mlx = w.at(each.name).at("bias").tensor(&[count, rows]);
    mlx.or(woven(each, |name, rows| w.at(format_args!("{name}_bias")).tensor(&[count, rows])))
}

/// Outside MLX, the rows of the gate and up projections are interleaved in one tensor.
fn woven(each: &Projection, tensor: impl Fn(&str, usize) -> Origin) -> Origin {
    match each.half {
        Some(half) => tensor("gate_up_proj", 2 * each.shape[1]).rows(half..half + 1, 2),
        None => tensor("down_proj", each.shape[1]),
    }
}
