//! Granite, Nemotron-H and LFM2, which may have Mamba-2 or a short convolution in place of attention.

use anyhow::Result;
use serde_json::json;

use super::llama::permuted_decoder;
use super::{Architecture, deepseek};
use crate::model::{FULL, Model};
use crate::tensor::Tensor;

pub(super) const ALL: &[Architecture] = &[
    Architecture::new(&["granite", "granitemoe", "granitehybrid"], granite).renaming(&[
        ("ssm_in", "mamba.in_proj"),
        ("ssm_conv1d", "mamba.conv1d"),
        ("ssm_a", "mamba.A_log"),
        ("ssm_d", "mamba.D"),
        ("ssm_dt.bias", "mamba.dt_bias"),
        ("ssm_norm", "mamba.norm"),
        ("ssm_out", "mamba.out_proj"),
        ("ffn_gate_inp", "block_sparse_moe.router.layer"),
        ("ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"),
        ("ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"),
        ("ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"),
        ("ffn_gate_up_shexp", "shared_mlp.input_linear"),
        ("ffn_down_shexp", "shared_mlp.output_linear"),
    ]),
    Architecture::new(&["nemotron_h", "nemotron_h_moe"], nemotron_h).renaming(&[
        ("token_embd", "model.embeddings"),
        ("output_norm", "model.norm_f"),
        ("attn_norm", "norm"),
        ("attn_q", "mixer.q_proj"),
        ("attn_k", "mixer.k_proj"),
        ("attn_v", "mixer.v_proj"),
        ("attn_output", "mixer.o_proj"),
        ("ssm_in", "mixer.in_proj"),
        ("ssm_conv1d", "mixer.conv1d"),
        ("ssm_a", "mixer.A_log"),
        ("ssm_d", "mixer.D"),
        ("ssm_dt.bias", "mixer.dt_bias"),
        ("ssm_norm", "mixer.norm"),
        ("ssm_out", "mixer.out_proj"),
        ("ffn_up", "mixer.up_proj"),
        ("ffn_down", "mixer.down_proj"),
        ("ffn_gate_inp", "mixer.gate"),
        ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
        ("ffn_up_exps", "mixer.switch_mlp.fc1"),
        ("ffn_down_exps", "mixer.switch_mlp.fc2"),
        ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
        ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
        ("ffn_latent_down", "mixer.fc1_latent_proj"),
        ("ffn_latent_up", "mixer.fc2_latent_proj"),
    ]),
    Architecture::new(&["lfm2", "lfm2moe"], lfm2).renaming(&[
        ("token_embd_norm", "model.embedding_norm"),
        ("output_norm", "model.embedding_norm"),
        ("attn_norm", "operator_norm"),
        ("attn_q_norm", "self_attn.q_layernorm"),
        ("attn_k_norm", "self_attn.k_layernorm"),
        ("attn_output", "self_attn.out_proj"),
        ("shortconv", "conv"),
        ("ffn_norm", "ffn_norm"),
        ("ffn_gate", "feed_forward.w1"),
        ("ffn_down", "feed_forward.w2"),
        ("ffn_up", "feed_forward.w3"),
        ("ffn_gate_inp", "feed_forward.gate"),
        ("exp_probs_b.bias", "feed_forward.expert_bias"),
        ("ffn_gate_exps", "feed_forward.switch_mlp.gate_proj"),
        ("ffn_up_exps", "feed_forward.switch_mlp.up_proj"),
        ("ffn_down_exps", "feed_forward.switch_mlp.down_proj"),
    ]),
];

const RECURRENT: &str = "linear_attention";

/// The file has the negative of its exponential.
pub(super) fn a_log(a: &Tensor) -> Result<Tensor> {
    Ok(a.flattened()?.mapped(|a| (-a).ln()))
}

/// The file has a row of the norm's gains for each group.
fn restore_mamba(model: &mut Model) -> Result<()> {
    model.tensors.rewrite(&["ssm_a"], a_log)?;
    model.tensors.rewrite(&["ssm_norm"], Tensor::flattened)
}

/// Only the hybrid family has Mamba-2, a shared MLP or attention without RoPE.
fn granite(model: &mut Model) -> Result<()> {
    let keys = model.keys;
    let has_experts = model.tensors.has("ffn_gate_inp.weight");
    // llama.cpp's Granites take this key as their switch for RoPE.
    let has_rope = keys.optional("rope.scaling.finetuned")?.unwrap_or(true);
    let is_hybrid = !has_rope || model.tensors.has("ssm_a") || model.tensors.has("ffn_down_shexp.weight");
    let plain_type = if has_experts { "granitemoe" } else { "granite" };
    permuted_decoder(model, if is_hybrid { "granitemoehybrid" } else { plain_type })?;
    model.config["attention_multiplier"] = (model.head_dim()? as f32).sqrt().recip().into();
    model.copy(&[
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("logits_scaling", "logit_scale"),
        ("residual_multiplier", "residual_scale"),
    ])?;
    if !is_hybrid {
        return Ok(());
    }

    model.set_layers("layer_types", &model.layers_with("ssm_a"), [RECURRENT, FULL]);
    model.set_width(
        "shared_intermediate_size",
        if has_experts { "ffn_down_shexp.weight" } else { "ffn_down.weight" },
    );
    model.set(json!({
        "mamba_conv_bias": model.tensors.has("ssm_conv1d.bias"),
        "mamba_expand": keys.optional::<usize>("ssm.inner_size")?.map(|inner| inner / model.hidden),
        "mamba_proj_bias": model.tensors.has("ssm_in.bias"),
        "num_local_experts": if has_experts { keys.count("expert_count")? } else { 0 },
        "position_embedding_type": if has_rope { "rope" } else { "nope" },
    }));
    model.copy(&[
        ("mamba_d_conv", "ssm.conv_kernel"),
        ("mamba_d_state", "ssm.state_size"),
        ("mamba_n_groups", "ssm.group_count"),
        ("mamba_n_heads", "ssm.time_step_rank"),
    ])?;
    model.tensors.join(&["ffn_gate_shexp", "ffn_up_shexp"], "ffn_gate_up_shexp", Tensor::stacked)?;
    restore_mamba(model)
}

/// Each layer has one block, which its tensors show.
fn nemotron_h(model: &mut Model) -> Result<()> {
    const SIGNS: [(&str, char); 3] =
        [("ssm_a", 'M'), ("attn_output.weight", '*'), ("ffn_gate_inp.weight", 'E')];
    permuted_decoder(model, "nemotron_h")?;
    let (keys, tensors) = (model.keys, &model.tensors);
    let letter = |layer| SIGNS.into_iter().find(|(sign, _)| tensors.in_layer(layer, sign).is_some());
    let heads = keys.count("ssm.time_step_rank")?;
    model.set(json!({
        "conv_kernel": keys.count("ssm.conv_kernel")?,
        "hybrid_override_pattern": String::from_iter((0..model.depth).map(|layer| letter(layer).map_or('-', |sign| sign.1))),
        "layer_norm_epsilon": model.norm_eps()?,
        "mamba_head_dim": keys.get::<usize>("ssm.inner_size")? / heads,
        "mamba_num_heads": heads,
        "moe_latent_size": tensors.first("ffn_latent_down.weight").map(Tensor::height),
        "n_groups": keys.count("ssm.group_count")?,
        "ssm_state_size": keys.count("ssm.state_size")?,
        "use_bias": tensors.has("ssm_in.bias"),
        "use_conv_bias": tensors.has("ssm_conv1d.bias"),
    }));
    if model.tensors.has("ffn_gate_inp.weight") {
        model.set_width("moe_shared_expert_intermediate_size", "ffn_down_shexp.weight");
        deepseek::balanced_experts(model)?;
    }
    restore_mamba(model)
}

fn lfm2(model: &mut Model) -> Result<()> {
    model.decoder(if model.leading_dense_layers() < model.depth { "lfm2_moe" } else { "lfm2" })?;
    model.set_layers("layer_types", &model.layers_with("shortconv.conv.weight"), ["conv", FULL]);
    model.set(json!({
        "block_auto_adjust_ff_dim": false,
        "conv_bias": model.tensors.has("shortconv.conv.bias"),
        "norm_eps": model.norm_eps()?,
        "num_dense_layers": model.leading_dense_layers(),
        "use_expert_bias": model.tensors.has("exp_probs_b.bias"),
    }));
    model.copy(&[("conv_L_cache", "shortconv.l_cache"), ("routed_scaling_factor", "expert_weights_scale")])
}
