//! Gemma 4's tower, and the embedder that its unified models have in place of one.

use anyhow::Result;

use super::{Kind, Tower};
use crate::tensor::Tensor;

const PLACEHOLDER: &str = "<|image|>";
const CHANNELS: usize = 3;

pub(super) const KIND: Kind = Kind {
    name: "gemma4v",
    models: &[("gemma4", "gemma4")],
    placeholder: PLACEHOLDER,
    ollama_names: &[],
    restore: with_tower,
    renames: &[&[
        ("v.patch_embd", "vision_tower.patch_embedder.input_proj"),
        ("v.position_embd.weight", "vision_tower.patch_embedder.position_embedding_table"),
        ("v.std_bias", "vision_tower.std_bias"),
        ("v.std_scale", "vision_tower.std_scale"),
        ("mm.input_projection", "embed_vision.embedding_projection"),
        ("ln1", "input_layernorm"),
        ("attn_post_norm", "post_attention_layernorm"),
        ("ln2", "pre_feedforward_layernorm"),
        ("ffn_post_norm", "post_feedforward_layernorm"),
        ("attn_q_norm", "self_attn.q_norm"),
        ("attn_k_norm", "self_attn.k_norm"),
        // A projection's module holds its bounds, and a `linear` that holds its weight.
        ("attn_q.weight", "self_attn.q_proj.linear.weight"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k.weight", "self_attn.k_proj.linear.weight"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v.weight", "self_attn.v_proj.linear.weight"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_out.weight", "self_attn.o_proj.linear.weight"),
        ("attn_out", "self_attn.o_proj"),
        ("ffn_gate.weight", "mlp.gate_proj.linear.weight"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up.weight", "mlp.up_proj.linear.weight"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down.weight", "mlp.down_proj.linear.weight"),
        ("ffn_down", "mlp.down_proj"),
    ]],
    layers: "vision_tower.encoder.layers",
};

pub(super) const UNIFIED: Kind = Kind {
    name: "gemma4uv",
    models: &[("gemma4", "gemma4_unified")],
    placeholder: PLACEHOLDER,
    ollama_names: &[],
    restore: unified,
    renames: &[&[
        ("v.patch_norm.1", "vision_embedder.patch_ln1"),
        ("v.patch_embd", "vision_embedder.patch_dense"),
        ("v.patch_norm.2", "vision_embedder.patch_ln2"),
        ("v.position_embd.weight", "vision_embedder.pos_embedding"),
        ("v.patch_norm.3", "vision_embedder.pos_norm"),
        ("mm.input_projection", "embed_vision.embedding_projection"),
    ]],
    layers: "",
};

/// What the two kinds share. Returns the places that the table of positions has on each axis.
fn patches(tower: &mut Tower) -> Result<usize> {
    const USUAL_MERGE: usize = 3;
    let keys = tower.keys;
    let merge = keys.optional_count("vision.projector.scale_factor")?.unwrap_or(USUAL_MERGE);
    tower.config["pooling_kernel_size"] = merge.into();
    keys.copy(&mut tower.config, &[("rms_norm_eps", "vision.attention.layer_norm_epsilon")])?;
    if let Some(pixels) = keys.optional::<usize>("vision.image_max_pixels")? {
        tower.processor["max_soft_tokens"] =
            (pixels / (keys.count("vision.patch_size")? * merge).pow(2)).into();
    }
    tower.tensors.rewrite(&["v.patch_embd.weight"], |weight| {
        let weight = weight.reshaped(&[weight.shape[0], weight.len() / weight.shape[0]])?;
        Ok(weight.with_columns_from(1, in_planes(&weight, weight.width())?))
    })?;
    Ok(tower.tensors.required("v.position_embd.weight")?.height())
}

/// Where the file has each of a patch's `values`. It has a plane for each channel, and transformers has each pixel's
/// channels together.
fn in_planes(tensor: &Tensor, values: usize) -> Result<impl Fn(usize) -> usize + use<>> {
    tensor.expect(values.is_multiple_of(CHANNELS))?;
    Ok(move |value| value % CHANNELS * (values / CHANNELS) + value / CHANNELS)
}

fn with_tower(tower: &mut Tower) -> Result<()> {
    tower.transformer()?;
    tower.config["position_embedding_size"] = patches(tower)?.into();
    let head_dim = tower.tensors.required("attn_k_norm.weight")?.len();
    tower.config["head_dim"] = head_dim.into();
    tower.config["num_key_value_heads"] =
        (tower.tensors.required("attn_k.weight")?.height() / head_dim).into();
    tower.config["standardize"] = tower.tensors.has("v.std_bias").into();
    tower.config["use_clipped_linears"] = tower.tensors.has("attn_q.input_min").into();
    Ok(())
}

fn unified(tower: &mut Tower) -> Result<()> {
    /// The table has positions for columns and for rows.
    const AXES: usize = 2;
    let places = patches(tower)?;
    tower.config["mm_posemb_size"] = places.into();
    tower.config["mm_embed_dim"] = tower.keys.get("vision.embedding_length")?;
    tower
        .tensors
        .rewrite(&["v.patch_norm.1"], |norm| Ok(norm.with_rows_from(in_planes(norm, norm.len())?)))?;
    // transformers has a place's two rows together.
    tower.tensors.rewrite(&["v.position_embd"], |table| {
        let reordered = table.with_rows_from(move |row| row % AXES * places + row / AXES);
        reordered.reshaped(&[places, AXES, table.width()])
    })
}
