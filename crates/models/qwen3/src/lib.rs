//! Qwen3, dense and with experts. It is Llama with QK norm: an RMSNorm on each head of the queries and keys.
//! Qwen3-VL's text model is the same, with M-RoPE for the tokens of pictures.
//!
//! References:
//!
//! - [Qwen3 Technical Report](https://arxiv.org/abs/2505.09388)
//! - [`modeling_qwen3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3/modeling_qwen3.py)
//! - [`modeling_qwen3_moe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_moe/modeling_qwen3_moe.py)
//! - [`modeling_qwen3_vl_moe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_vl_moe/modeling_qwen3_vl_moe.py)

use celer_core::{Architecture, Config, Graph, Origin, Value, Weights, inventory};
use celer_layers::{
    Attention, Block, Decoder, Experts, Mlp, Norm, Projection, Result, stepped_sparse_layers, windows,
};

inventory::submit! {
    Architecture::new(&["qwen3"], dense).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"head_dim": 128, "max_position_embeddings": 32768, "max_window_layers": 28,
            "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096}"#,
    )
}

inventory::submit! {
    Architecture::new(&["qwen3_moe"], with_experts).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"decoder_sparse_step": 1, "max_position_embeddings": 32768, "mlp_only_layers": [],
            "norm_topk_prob": false, "num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4,
            "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096}"#,
    )
}

inventory::submit! {
    Architecture::new(&["qwen3_vl", "qwen3_vl_text"], dense).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"head_dim": 128, "max_position_embeddings": 128000, "max_window_layers": 0, "rms_norm_eps": 1e-6,
            "rope_theta": 5e5}"#,
    )
}

inventory::submit! {
    Architecture::new(&["qwen3_vl_moe", "qwen3_vl_moe_text"], with_experts)
        .with_turn_enders(&["<|im_end|>"])
        .with_defaults(
            r#"{"decoder_sparse_step": 1, "max_position_embeddings": 128000, "mlp_only_layers": [],
                "norm_topk_prob": true, "num_experts": 60, "num_experts_per_tok": 4, "num_key_value_heads": 16,
                "rms_norm_eps": 1e-6, "rope_theta": 5e5}"#,
        )
}

fn dense(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mlp = Mlp::new(config)?;
    build(g, config, w, config.get("max_window_layers")?, |_| &mlp)
}

fn with_experts(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mlp = Mlp::new(config)?;
    let mut experts = Experts { weights, ..Experts::new(config, "moe_intermediate_size")? };
    experts.route.normalize = config.flag("norm_topk_prob")?;
    let sparse = stepped_sparse_layers(config)?;
    build(g, config, w, 0, |index| if sparse[index] { &experts } else { &mlp })
}

/// Qwen3-VL was published with each expert's matrices transposed. As in transformers, a tensor counts as transposed
/// unless it has the usual shape.
fn weights(each: &Projection) -> Origin {
    let [count, rows, cols] = each.shape;
    let (name, stored_rows) =
        if each.half.is_some() { ("gate_up_proj", 2 * rows) } else { ("down_proj", rows) };
    let tensor = each.module.at("experts").at(name);
    let whole = tensor.tensor(&[count, stored_rows, cols]).beside(&tensor, &[count, stored_rows, cols]);
    let whole = whole.or(tensor.tensor(&[count, cols, stored_rows]).transposed(stored_rows));
    let start = each.half.unwrap_or(0) * rows;
    each.stacked().or(each.one_by_one(each.name)).or(whole.rows(start..start + rows, stored_rows))
}

fn build<'a>(
    g: &mut Graph,
    config: &Config,
    w: Weights,
    first_sliding: usize,
    mlp_of: impl Fn(usize) -> &'a dyn Block,
) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = Attention { qk_norm: Some(Norm::new(config)?), ..Attention::new(config)? };
    let slides = config.flag("use_sliding_window")?;
    let windows = windows(config, |index| slides && index >= first_sliding)?;

    let mut x = decoder.embed(g)?;
    for (index, layer) in decoder.layers().enumerate() {
        x = decoder.layer(g, x, &layer, &attention.with_window(windows[index]), mlp_of(index))?;
    }
    decoder.head(g, x)
}
