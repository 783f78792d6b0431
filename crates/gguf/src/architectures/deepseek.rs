//! DeepSeek V3 and V3.2, and the GLMs that share their experts or their attention.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Architecture;
use crate::model::Model;
use crate::rope;
use crate::tensor::Tensor;
use crate::tensors::Renames;

pub(super) const ALL: &[Architecture] = &[
    Architecture::new(&["glm4moe"], glm4_moe),
    Architecture::new(&["deepseek2", "glm4moelite"], deepseek2).renaming(LATENT),
    Architecture::new(&["deepseek32"], |model| indexed(model, "deepseek_v32")).renaming(LATENT),
    Architecture::new(&["glm-dsa"], glm_dsa).renaming(LATENT),
];

/// The converter splits `kv_b_proj` by head just as MLX does, so its halves take MLX's names.
const LATENT: Renames = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.embed_q"),
    ("attn_v_b", "self_attn.unembed_out"),
    ("indexer.attn_k", "self_attn.indexer.wk"),
    ("indexer.attn_q_b", "self_attn.indexer.wq_b"),
    ("indexer.k_norm", "self_attn.indexer.k_norm"),
    ("indexer.proj", "self_attn.indexer.weights_proj"),
];

/// Experts that are chosen by sigmoid scores and a bias, beside shared ones.
pub(super) fn balanced_experts(model: &mut Model) -> Result<()> {
    const SOFTMAX: u32 = 1;
    let keys = model.keys;
    let is_softmax =
        keys.optional("expert_gating_func")? == Some(SOFTMAX) || !model.tensors.has("exp_probs_b.bias");
    ensure!(
        !is_softmax,
        "the model chooses its experts by softmax, as DeepSeek V2 does, which is not supported"
    );
    let width = |name| model.tensors.first(name).map(Tensor::width);
    let shared = width("ffn_down_shexp.weight").zip(width("ffn_down_exps.weight"));
    // llama.cpp takes zero to mean that a setting is off.
    let count = |key| anyhow::Ok(keys.optional::<usize>(key)?.unwrap_or(0).max(1));
    let scale = keys.optional::<f32>("expert_weights_scale")?.filter(|&scale| scale != 0.0);
    model.set(json!({
        "n_group": count("expert_group_count")?,
        "n_routed_experts": keys.count("expert_count")?,
        "n_shared_experts": shared.map_or(0, |(shared, each)| shared / each),
        "norm_topk_prob": keys.optional("expert_weights_norm")?.unwrap_or(false),
        "routed_scaling_factor": scale.unwrap_or(1.0),
        "topk_group": count("expert_group_used_count")?,
    }));
    Ok(())
}

/// States which layers have experts. Returns whether all the others come first.
fn dense_layers(model: &mut Model) -> bool {
    let is_sparse = model.layers_with("ffn_gate_inp.weight");
    model.config["first_k_dense_replace"] = model.leading_dense_layers().into();
    model.set_layers("mlp_layer_types", &is_sparse, ["sparse", "dense"]);
    is_sparse.is_sorted()
}

fn glm4_moe(model: &mut Model) -> Result<()> {
    model.decoder("glm4_moe")?;
    model.config["use_qk_norm"] = model.tensors.has("attn_q_norm.weight").into();
    dense_layers(model);
    balanced_experts(model)
}

/// GLM-4.7-Flash is converted to this architecture too. It differs in its tokenizer, and may have dense layers anywhere.
fn deepseek2(model: &mut Model) -> Result<()> {
    let pre_tokenizer = model.keys.metadata.optional::<String>("tokenizer.ggml.pre")?;
    let is_glm = !dense_layers(model)
        || model.keys.prefix == "glm4moelite"
        || pre_tokenizer.is_some_and(|pre| pre == "glm4");
    latent(model, if is_glm { "glm4_moe_lite" } else { "deepseek_v3" })
}

fn latent(model: &mut Model, model_type: &str) -> Result<()> {
    /// The converter multiplies `mscale_all_dim` by this.
    const MSCALE_FACTOR: f32 = 0.1;
    model.bare_decoder(model_type)?;
    balanced_experts(model)?;
    let (keys, rotated) = (model.keys, model.keys.count("rope.dimension_count")?);
    let [plain_dim, value_dim] =
        match ["attn_k_b.weight", "attn_v_b.weight"].map(|name| model.tensors.first(name)) {
            [Some(for_keys), Some(for_values)] => [for_keys.width(), for_values.height()],
            _ => [
                keys.count("attention.key_length")?.saturating_sub(rotated),
                keys.count("attention.value_length")?,
            ],
        };
    // Some files have both the whole and its halves.
    if model.tensors.has("attn_k_b.weight") {
        model.tensors.remove("attn_kv_b");
    }
    let mut rope = rope::parameters(model, rotated)?;
    if let Some(multiplier) = keys.optional::<f32>("rope.scaling.yarn_log_multiplier")? {
        ["mscale", "mscale_all_dim"]
            .into_iter()
            .for_each(|key| rope[key] = (multiplier / MSCALE_FACTOR).into());
    }
    model.set(json!({
        "attention_bias": model.tensors.has("attn_output.bias"),
        "kv_lora_rank": keys.get::<usize>("attention.kv_lora_rank")?,
        "q_lora_rank": model.tensors.first("attn_q_a.weight").map(Tensor::height),
        "qk_nope_head_dim": plain_dim,
        "qk_rope_head_dim": rotated,
        "rope_parameters": rope,
        "v_head_dim": value_dim,
    }));
    Ok(())
}

pub(super) fn indexer(model: &mut Model) -> Result<()> {
    model.copy(&[
        ("index_head_dim", "attention.indexer.key_length"),
        ("index_n_heads", "attention.indexer.head_count"),
        ("index_topk", "attention.indexer.top_k"),
    ])
}

fn indexed(model: &mut Model, model_type: &str) -> Result<()> {
    dense_layers(model);
    indexer(model)?;
    latent(model, model_type)
}

fn glm_dsa(model: &mut Model) -> Result<()> {
    let stated = model.keys.optional::<Vec<bool>>("attention.indexer.types")?;
    let mut has_own = stated.unwrap_or_else(|| model.layers_with("indexer.attn_k.weight"));
    has_own.truncate(model.depth);
    model.set_layers("indexer_types", &has_own, ["full", "shared"]);
    indexed(model, "glm_moe_dsa")
}
