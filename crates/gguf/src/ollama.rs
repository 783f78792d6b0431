//! How the files in Ollama's library differ from llama.cpp's. Ollama has a converter of its own, and lists the
//! differences in its `llama/compat` folder.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::keys::Keys;
use crate::tensors::Tensors;

/// Ollama's name for one of llama.cpp's keys, if it has another.
pub(crate) fn spelling_of(key: &str) -> Option<&'static str> {
    Some(match key {
        "attention.temperature_scale" => "rope.scaling_beta",
        "rope.freq_base" => "rope.global.freq_base",
        "rope.freq_base_swa" => "rope.local.freq_base",
        "rope.scaling.yarn_beta_fast" => "rope.scaling.beta_fast",
        "rope.scaling.yarn_beta_slow" => "rope.scaling.beta_slow",
        "rope.scaling.yarn_log_multiplier" => "rope.scaling.mscale_all_dim",
        "vision.image_max_pixels" => "vision.longest_edge",
        "vision.image_min_pixels" => "vision.shortest_edge",
        "vision.spatial_merge_size" => "spatial_merge_size",
        _ => return None,
    })
}

/// Gives a text model's tensors llama.cpp's names, and drops those that celer has no use for.
pub(crate) fn respell(tensors: &mut Tensors) -> Result<()> {
    // The audio tower, and a draft head that is stored in no settled way.
    for module in ["a", "mtp"] {
        tensors.remove(module);
    }
    tensors.respell(&[
        ("attn_out", "attn_output"),
        ("dense.0", "dense_2"),
        ("dense.1", "dense_3"),
        ("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"),
        ("ffn_latent_in", "ffn_latent_down"),
        ("ffn_latent_out", "ffn_latent_up"),
        ("norm", "output_norm"),
    ])
}

/// Whether this is one of Ollama's Gemma 3 files, which leave out the scaling of RoPE.
pub(crate) fn is_gemma3(keys: Keys) -> bool {
    let own_keys =
        ["mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base", "vision.block_count"];
    own_keys.into_iter().any(|key| keys.has(key))
        || !keys.has("attention.layer_norm_rms_epsilon")
        || keys.metadata.has("tokenizer.ggml.add_padding_token")
}

/// Puts the sampling defaults of Ollama's `params` layer in place of those in the model's `generation_config.json`.
pub(crate) fn read_parameters(path: &Path, generation: &mut Value) -> Result<()> {
    let read = || anyhow::Ok(serde_json::from_slice::<Value>(&std::fs::read(path)?)?);
    let parameters =
        read().with_context(|| format!("can't read the model's parameters in {}", path.display()))?;
    let same = ["min_p", "temperature", "top_k", "top_p"].map(|key| (key, key));
    for (key, ollamas) in same.into_iter().chain([("repetition_penalty", "repeat_penalty")]) {
        if let Some(value) = parameters.get(ollamas) {
            generation[key] = value.clone();
        }
    }
    Ok(())
}
