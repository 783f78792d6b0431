//! DeepSeek V4.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Architecture, deepseek};
use crate::model::{Model, SLIDING};
use crate::rope;

pub(super) const ALL: &[Architecture] = &[Architecture::new(&["deepseek4"], restore).renaming(&[
    ("output_hc_fn.weight", "model.hc_head.hc_fn"),
    ("output_hc_base.weight", "model.hc_head.hc_base"),
    ("output_hc_scale.weight", "model.hc_head.hc_scale"),
    ("hc_attn_fn.weight", "attn_hc.fn"),
    ("hc_attn_base.weight", "attn_hc.base"),
    ("hc_attn_scale.weight", "attn_hc.scale"),
    ("hc_ffn_fn.weight", "ffn_hc.fn"),
    ("hc_ffn_base.weight", "ffn_hc.base"),
    ("hc_ffn_scale.weight", "ffn_hc.scale"),
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_norm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv", "self_attn.kv_proj"),
    ("attn_kv_a_norm", "self_attn.kv_norm"),
    ("attn_output_a", "self_attn.o_a_proj"),
    ("attn_output_b", "self_attn.o_b_proj"),
    ("attn_compressor_ape.weight", "self_attn.compressor.position_bias"),
    ("attn_compressor_gate", "self_attn.compressor.gate_proj"),
    ("attn_compressor_kv", "self_attn.compressor.kv_proj"),
    ("attn_compressor_norm", "self_attn.compressor.kv_norm"),
    ("indexer_compressor_ape.weight", "self_attn.compressor.indexer.position_bias"),
    ("indexer_compressor_gate", "self_attn.compressor.indexer.gate_proj"),
    ("indexer_compressor_kv", "self_attn.compressor.indexer.kv_proj"),
    ("indexer_compressor_norm", "self_attn.compressor.indexer.kv_norm"),
    ("indexer.attn_q_b", "self_attn.compressor.indexer.q_b_proj"),
    ("indexer.proj", "self_attn.compressor.indexer.scorer.weights_proj"),
    ("ffn_gate_tid2eid.weight", "mlp.gate.tid2eid"),
])];

const POOLED: &str = "heavily_compressed_attention";
const INDEXED: &str = "compressed_sparse_attention";

fn restore(model: &mut Model) -> Result<()> {
    model.bare_decoder("deepseek_v4")?;
    deepseek::indexer(model)?;
    model.copy(&[
        ("compress_rope_theta", "attention.compress_rope_freq_base"),
        ("hc_eps", "hyper_connection.epsilon"),
        ("hc_mult", "hyper_connection.count"),
        ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
        ("norm_topk_prob", "expert_weights_norm"),
        ("num_hash_layers", "hash_layer_count"),
        ("o_groups", "attention.output_group_count"),
        ("o_lora_rank", "attention.output_lora_rank"),
        ("q_lora_rank", "attention.q_lora_rank"),
        ("qk_rope_head_dim", "rope.dimension_count"),
        ("rope_theta", "rope.freq_base"),
        ("routed_scaling_factor", "expert_weights_scale"),
        ("sliding_window", "attention.sliding_window"),
    ])?;
    let head_dim = model.head_dim()?;
    let settings = json!({
        "head_dim": head_dim,
        "rope_scaling": rope::parameters(model, head_dim)?,
        "swiglu_limit": model.keys.of_some_layers::<f32>("swiglu_clamp_exp")?,
    });
    model.set(settings);
    // The router has a second bias for a picture's tokens.
    model.tensors.remove("exp_probs_b_vl");
    layer_types(model)
}

/// A layer's ratio is the number of tokens that it pools, or zero.
fn layer_types(model: &mut Model) -> Result<()> {
    const RATIOS: &str = "attention.compress_ratios";
    let ratios: Vec<usize> = model.keys.get(RATIOS)?;
    let (mut types, mut rates) = (Vec::new(), json!({}));
    for (ratio, has_indexer) in ratios.into_iter().zip(model.layers_with("indexer.proj.weight")) {
        let kind = match ratio {
            0 => SLIDING,
            _ if has_indexer => INDEXED,
            _ => POOLED,
        };
        ensure!(
            rates[kind].is_null() || rates[kind] == ratio,
            model.keys.invalid(RATIOS, "the same for layers of a kind")
        );
        rates[kind] = ratio.into();
        types.push(kind);
    }
    model.set(json!({"compress_rates": rates, "layer_types": types}));
    Ok(())
}
