//! The four Gemmas, and EmbeddingGemma.

use anyhow::{Context, Result};
use serde_json::json;

use super::Architecture;
use crate::model::Model;
use crate::tensor::Tensor;
use crate::tensors::Renames;
use crate::{ollama, rope};

pub(super) const ALL: &[Architecture] = &[
    Architecture::new(&["gemma"], |model| with_offset_norms(model, "gemma")),
    Architecture::new(&["gemma2"], gemma2).renaming(SANDWICHED),
    Architecture::new(&["gemma3", "gemma-embedding"], gemma3).renaming(SANDWICHED),
    Architecture::new(&["gemma4"], gemma4).renaming(&[
        ("per_layer_token_embd", "model.embed_tokens_per_layer"),
        ("per_layer_model_proj", "model.per_layer_model_projection"),
        ("per_layer_proj_norm", "model.per_layer_projection_norm"),
        ("ffn_norm", "pre_feedforward_layernorm"),
        ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
        ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
        ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
        ("ffn_gate_inp.scale", "router.scale"),
        ("ffn_gate_inp", "router.proj"),
        ("ffn_down_exps.scale", "router.per_expert_scale"),
        ("ffn_gate_exps", "experts.switch_glu.gate_proj"),
        ("ffn_up_exps", "experts.switch_glu.up_proj"),
        ("ffn_down_exps", "experts.switch_glu.down_proj"),
        ("inp_gate", "per_layer_input_gate"),
        ("proj", "per_layer_projection"),
        ("post_norm", "post_per_layer_input_norm"),
        ("layer_output_scale.weight", "layer_scalar"),
    ]),
];

const SANDWICHED: Renames = &[("ffn_norm", "pre_feedforward_layernorm")];
const SOFTCAP: &str = "final_logit_softcapping";
const GLOBAL_THETA: f32 = 1e6;

fn with_offset_norms(model: &mut Model, model_type: &str) -> Result<()> {
    model.decoder(model_type)?;
    let in_blocks = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"];
    model.tensors.subtract_one(&in_blocks)?;
    model.tensors.subtract_one(&["attn_q_norm", "attn_k_norm", "output_norm"])
}

fn gemma2(model: &mut Model) -> Result<()> {
    with_offset_norms(model, "gemma2")?;
    model.copy(&[(SOFTCAP, SOFTCAP), ("attn_logit_softcapping", "attn_logit_softcapping")])?;
    if model.keys.has("attention.sliding_window") {
        model.windows_then_full(2)?;
    }
    query_scalar(model, 46)
}

/// The converter does not store it. It is the size of a head, except in the 27B model, which has this many layers.
fn query_scalar(model: &mut Model, depth_of_27b: usize) -> Result<()> {
    let usual = if model.depth == depth_of_27b { model.hidden / model.heads } else { model.head_dim()? };
    let stated = model.keys.optional::<f32>("attention.scale")?.map(|scale| scale.powi(-2));
    model.config["query_pre_attn_scalar"] = stated.unwrap_or(usual as f32).into();
    Ok(())
}

fn gemma3(model: &mut Model) -> Result<()> {
    /// The context of the models whose RoPE is scaled, and their factor.
    const SCALED: (usize, f32) = (131_072, 8.0);
    with_offset_norms(model, "gemma3_text")?;
    model.copy(&[(SOFTCAP, SOFTCAP)])?;
    let keys = model.keys;
    let embeds = keys.prefix == "gemma-embedding" || model.tensors.has("dense_2.weight");
    if embeds && !model.tensors.has("dense_2.weight") {
        tracing::warn!(
            "the file lacks EmbeddingGemma's dense layers, so its vectors are not the original model's"
        );
    }
    let is_bidirectional = embeds || keys.optional("attention.causal")? == Some(false);
    model.set(json!({"is_causal": null, "use_bidirectional_attention": is_bidirectional}));

    let rope = &mut model.config["rope_parameters"];
    rope["rope_theta"] = keys.optional("rope.freq_base")?.unwrap_or(GLOBAL_THETA).into();
    if ollama::is_gemma3(keys)
        && !keys.has("rope.scaling.factor")
        && keys.get::<usize>("context_length")? >= SCALED.0
    {
        (rope["rope_type"], rope["factor"]) = ("linear".into(), SCALED.1.into());
    }
    model.local_rope(rope::USUAL_THETA)?;
    model.windows_then_full(6)?;
    query_scalar(model, 62)
}

fn gemma4(model: &mut Model) -> Result<()> {
    model.split_qkv(1)?;
    model.bare_decoder("gemma4_text")?;
    model.copy(&[(SOFTCAP, SOFTCAP), ("num_kv_shared_layers", "attention.shared_kv_layers")])?;
    let slides = model.windows_then_full(6)?;
    let global_dim = model.head_dim()?;
    let local_dim = model.keys.optional_count("attention.key_length_swa")?.unwrap_or(global_dim);
    let [local, global] = [true, false].map(|wanted| slides.iter().position(|&slides| slides == wanted));
    let in_layer = |layer: Option<usize>, name| model.tensors.in_layer(layer?, name);
    let kv_heads = |layer, head_dim: usize| Some(in_layer(layer, "attn_k.weight")?.height() / head_dim);
    let mlp_width = |layer| in_layer(Some(layer), "ffn_down.weight").map(Tensor::width);
    let per_layer_table = model.tensors.first("per_layer_token_embd.weight");
    let settings = json!({
        "attention_k_eq_v": in_layer(global, "attn_v.weight").is_none(),
        "enable_moe_block": model.tensors.has("ffn_gate_inp.weight"),
        "global_head_dim": global_dim,
        "head_dim": local_dim,
        "hidden_size_per_layer_input": per_layer_table.map_or(0, |table| table.width() / model.depth),
        "num_global_key_value_heads": kv_heads(global, global_dim),
        "num_key_value_heads": kv_heads(local, local_dim).or(kv_heads(global, global_dim)),
        // The small models, which are those with per-layer inputs, read a picture's tokens causally.
        "use_bidirectional_attention": per_layer_table.is_none().then_some("vision"),
        "use_double_wide_mlp": mlp_width(0) != mlp_width(model.depth - 1),
        "vocab_size_per_layer_input": per_layer_table.map(Tensor::height),
    });
    model.set(settings);
    proportional_rope(model)
}

/// The converter keeps the pairs that are not rotated still, by dividing their frequencies by a huge number.
fn proportional_rope(model: &mut Model) -> Result<()> {
    const HUGE: f32 = 1e20;
    let table =
        model.tensors.remove("rope_freqs").pop().context("the file has no tensor `rope_freqs.weight`")?;
    let divisors = table.setting()?;
    let rotated = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    table.expect(divisors[rotated..].iter().all(|&divisor| divisor > HUGE))?;
    model.config["rope_parameters"] = json!({
        "partial_rotary_factor": rope::share(rotated, divisors.len()),
        "rope_theta": model.keys.optional("rope.freq_base")?.unwrap_or(GLOBAL_THETA),
        "rope_type": "proportional",
    });
    model.local_rope(rope::USUAL_THETA)
}
