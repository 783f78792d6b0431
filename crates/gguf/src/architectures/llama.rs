//! Llama, and the decoders that differ little from it.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Architecture;
use crate::model::Model;
use crate::rope;

pub(super) const ALL: &[Architecture] = &[
    Architecture::new(&["llama"], llama),
    Architecture::new(&["mistral3"], mistral3),
    Architecture::new(&["smollm3"], smollm3),
    Architecture::new(&["olmo2", "olmo3"], olmo),
    Architecture::new(&["phi3"], phi3)
        .renaming(&[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")]),
    Architecture::new(&["minimax-m2"], |model| model.decoder("minimax_m2"))
        .renaming(&[("exp_probs_b.bias", "mlp.e_score_correction_bias")]),
    Architecture::new(&["gpt-oss", "gptoss"], gpt_oss).renaming(&[
        ("ffn_gate_inp", "mlp.router"),
        ("ffn_gate_exps", "mlp.experts.gate_proj"),
        ("ffn_up_exps", "mlp.experts.up_proj"),
        ("ffn_down_exps", "mlp.experts.down_proj"),
    ]),
    Architecture::new(&["muse-glimmer"], muse_glimmer)
        .renaming(&[("attn_gate", "self_attn.gate_proj"), ("ffn_norm", "pre_feedforward_layernorm")]),
];

/// A decoder whose converter reorders its query and key heads.
pub(super) fn permuted_decoder(model: &mut Model, model_type: &str) -> Result<()> {
    model.decoder(model_type)?;
    let head_dim = model.head_dim()?;
    rope::restore_halves(&mut model.tensors, head_dim)
}

/// Mistral and Mixtral are converted to this architecture too.
fn llama(model: &mut Model) -> Result<()> {
    permuted_decoder(model, if model.tensors.has("ffn_gate_inp.weight") { "mixtral" } else { "llama" })?;
    window_in_every_layer(model)
}

fn window_in_every_layer(model: &mut Model) -> Result<()> {
    model.windows_then_full(0).map(drop)
}

fn mistral3(model: &mut Model) -> Result<()> {
    permuted_decoder(model, "ministral3")?;
    let rope = &mut model.config["rope_parameters"];
    rope["mscale"] = 1.0.into();
    model.keys.copy(rope, &[("mscale_all_dim", "rope.scaling.yarn_log_multiplier")])
}

fn smollm3(model: &mut Model) -> Result<()> {
    if let Some(rotates) = model.keys.optional::<Vec<bool>>("attention.rope_pattern")? {
        model.config["no_rope_layers"] = rotates.into_iter().map(u8::from).collect();
    }
    permuted_decoder(model, "smollm3")
}

/// OLMo 2 is OLMo 3 with no window.
fn olmo(model: &mut Model) -> Result<()> {
    model.decoder("olmo3")?;
    model.windows_then_full(4)?;
    model.local_rope(model.keys.optional("rope.freq_base")?.unwrap_or(rope::USUAL_THETA))
}

fn phi3(model: &mut Model) -> Result<()> {
    model.bare_decoder("phi3")?;
    model.attention()?;
    model.copy(&[("original_max_position_embeddings", "rope.scaling.original_context_length")])?;
    window_in_every_layer(model)
}

fn gpt_oss(model: &mut Model) -> Result<()> {
    model.decoder("gpt_oss")?;
    model.windows_then_full(2)?;
    // The model always has YaRN, untruncated. Older files do not say the second, and Ollama's say neither.
    let mut rope = model.config["rope_parameters"].take();
    if model.keys.has("rope.scaling.factor") {
        rope["truncate"] = false.into();
        rope::yarn(model, &mut rope)?;
    }
    model.config["rope_parameters"] = rope;
    Ok(())
}

fn muse_glimmer(model: &mut Model) -> Result<()> {
    permuted_decoder(model, "muse_glimmer_text")?;
    model.tensors.subtract_one(&["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"])?;
    model.copy(&[("output_multiplier", "logit_scale")])?;
    let theta = model.keys.optional("rope.freq_base")?.unwrap_or(rope::USUAL_THETA);
    let thetas = Vec::from_iter(
        model.windows_then_full(4)?.into_iter().map(|slides| if slides { theta } else { 0.0 }),
    );

    // The model's query and key norms have no gains. The converter makes some up, to hold the queries' factor.
    let factor = model.tensors.required("attn_q_norm.weight")?.setting()?[0];
    for (norm, gain) in [("attn_q_norm", factor), ("attn_k_norm", 1.0)] {
        for gains in model.tensors.remove(norm) {
            ensure!(gains.setting()?.iter().all(|&value| value == gain), "{gains} must hold only {gain}");
        }
    }
    model.set(json!({
        "final_logit_softcapping": model.keys.optional::<f32>("final_logit_softcapping")?,
        "layer_rope_theta": thetas,
        "qk_scale_factor": factor,
    }));
    Ok(())
}
