//! The tower of Qwen3-VL and Qwen3.5.

use anyhow::Result;
use serde_json::json;

use super::{Kind, Tower};
use crate::tensor::Tensor;

pub(super) const KIND: Kind = Kind {
    name: "qwen3vl_merger",
    models: &[
        ("qwen3vl", "qwen3_vl"),
        ("qwen3vlmoe", "qwen3_vl_moe"),
        ("qwen35", "qwen3_5"),
        ("qwen35moe", "qwen3_5_moe"),
    ],
    placeholder: "<|image_pad|>",
    ollama_names: &[
        ("v.patch_embed", "v.patch_embd"),
        ("v.pos_embed", "v.position_embd"),
        ("mlp.linear_fc1", "ffn_up"),
        ("mlp.linear_fc2", "ffn_down"),
        ("v.merger.norm", "v.post_ln"),
        ("v.merger.linear_fc1", "mm.0"),
        ("v.merger.linear_fc2", "mm.2"),
    ],
    restore,
    renames: &[&[
        ("v.patch_embd", "visual.patch_embed.proj"),
        ("v.position_embd", "visual.pos_embed"),
        ("ln1", "norm1"),
        ("attn_qkv", "attn.qkv"),
        ("attn_out", "attn.proj"),
        ("ln2", "norm2"),
        ("ffn_up", "mlp.linear_fc1"),
        ("ffn_down", "mlp.linear_fc2"),
        ("v.post_ln", "visual.merger.norm"),
        ("mm.0", "visual.merger.linear_fc1"),
        ("mm.2", "visual.merger.linear_fc2"),
        ("v.deepstack_merger", "visual.deepstack_merger_list"),
    ]],
    layers: "visual.blocks",
};

const CHANNELS: usize = 3;
/// A patch spans this many frames of a video.
const FRAMES: usize = 2;

fn restore(tower: &mut Tower) -> Result<()> {
    tower.transformer()?;
    tower.tensors.join(&["attn_q", "attn_k", "attn_v"], "attn_qkv", Tensor::stacked)?;
    let keys = tower.keys;
    // The family's defaults are under its own keys, which outrank the usual ones.
    tower.config["depth"] = tower.config["num_hidden_layers"].clone();
    tower.config["num_heads"] = tower.config["num_attention_heads"].clone();
    tower.config["num_position_embeddings"] =
        tower.tensors.required("v.position_embd.weight")?.height().into();
    tower.config["out_hidden_size"] = tower.tensors.required("mm.2.weight")?.height().into();
    keys.copy(&mut tower.config, &[("spatial_merge_size", "vision.spatial_merge_size")])?;

    for statistic in ["image_mean", "image_std"] {
        if tower.processor[statistic].is_null() {
            tower.processor[statistic] = json!([0.5, 0.5, 0.5]);
        }
    }
    let areas = [("min_pixels", "vision.image_min_pixels"), ("max_pixels", "vision.image_max_pixels")];
    keys.copy(&mut tower.processor, &areas)?;
    deepstack(tower)?;
    patch_embedding(tower)
}

/// llama.cpp numbers a merger by the layer that feeds it, and transformers by its place among the mergers.
fn deepstack(tower: &mut Tower) -> Result<()> {
    let feeds: Vec<bool> = tower.keys.optional("vision.is_deepstack_layers")?.unwrap_or_default();
    let mut layers = Vec::from_iter((0..feeds.len()).filter(|&layer| feeds[layer]));
    for (number, layer) in layers.iter().enumerate() {
        for (from, to) in [("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")] {
            let (from, to) =
                (format!("v.deepstack.{layer}.{from}"), format!("v.deepstack_merger.{number}.{to}"));
            tower.tensors.respell(&[(&from, &to)])?;
        }
    }
    if tower.is_ollamas() {
        layers = tower.keys.optional("vision.deepstack_visual_indexes")?.unwrap_or_default();
    }
    tower.config["deepstack_visual_indexes"] = layers.into();
    Ok(())
}

/// llama.cpp has a tensor for each frame, and Ollama one with fewer axes.
fn patch_embedding(tower: &mut Tower) -> Result<()> {
    const WEIGHT: &str = "v.patch_embd.weight";
    let (hidden, patch) =
        (tower.keys.get("vision.embedding_length")?, tower.keys.count("vision.patch_size")?);
    if !tower.is_ollamas() {
        let picks = [0..patch, patch..FRAMES * patch].map(|frame| vec![frame]);
        tower.tensors.respell(&[("v.patch_embd.weight.1", "second_frame")])?;
        tower
            .tensors
            .join(&[WEIGHT, "second_frame"], WEIGHT, |frames| Tensor::woven(frames, picks.to_vec()))?;
    }
    tower.tensors.rewrite(&[WEIGHT], |weight| weight.reshaped(&[hidden, CHANNELS, FRAMES, patch, patch]))
}
