//! The config keys that models were published with, which mlx-lm and mlx-vlm read and transformers no longer saves.

use serde_json::Value;

use crate::json::Object;

/// States what a family's newer keys say under its older ones too.
pub(super) fn use_older_family_keys(text: &mut Object, model_type: &str) {
    let stated = |text: &Object, key: &str| text.get(key).cloned().unwrap_or_default();
    if let Some(types) = stated(text, "mlp_layer_types").as_array() {
        let dense = types.iter().take_while(|kind| *kind == "dense").count();
        text.insert("first_k_dense_replace".into(), dense.into());
    }
    // Only Gemma 4's full layers have sizes of their own.
    if let Some(sizes) =
        stated(text, "per_layer_config").as_object().and_then(|layers| layers.values().next())
    {
        fill(text, "global_head_dim", sizes["head_dim"].clone());
        fill(text, "num_global_key_value_heads", sizes["num_key_value_heads"].clone());
    }
    match model_type {
        "glm_moe_dsa" => {
            fill(text, "topk_method", "noaux_tc".into());
            fill(text, "scoring_func", "sigmoid".into());
            fill(text, "moe_layer_freq", 1.into());
        }
        "granitemoehybrid" => {
            for kind in text.get_mut("layer_types").and_then(Value::as_array_mut).into_iter().flatten() {
                let is_recurrent = *kind == "linear_attention" || *kind == "mamba";
                *kind = if is_recurrent { "mamba" } else { "attention" }.into();
            }
        }
        "lfm2" => fill(text, "block_dim", stated(text, "hidden_size")),
        "nemotron_h" => _ = text.insert("mamba_proj_bias".into(), (stated(text, "use_bias") == true).into()),
        _ => {}
    }
}

/// The same for a whole config that has a tower, whose defaults have been filled in.
pub(super) fn use_older_tower_keys(file: &mut Object, model_type: &str) {
    match model_type {
        "gemma3" => {
            if let Some(tokens) = file.get("mm_tokens_per_image").cloned() {
                file["text_config"]["mm_tokens_per_image"] = tokens;
            }
        }
        "gemma4_unified" => {
            let tower = &mut file["vision_config"];
            let sides = tower["patch_size"].as_u64().zip(tower["pooling_kernel_size"].as_u64());
            if let Some((patch, patches)) = sides {
                tower["model_patch_size"] = (patch * patches).into();
            }
        }
        "qwen3_vl" | "qwen3_vl_moe" => file["vision_config"]["model_type"] = model_type.into(),
        _ => {}
    }
}

/// Repeats `rope_parameters` as `rope_theta` and `rope_scaling`.
pub(super) fn use_older_rope_keys(text: &mut Object, rope: &Value) {
    let global = rope.get("full_attention").unwrap_or(rope);
    // At the top level, this share would hold for the sliding layers too.
    let share = &global["partial_rotary_factor"];
    let is_shared =
        rope.get("sliding_attention").is_none_or(|local| local["partial_rotary_factor"] == *share);
    for (key, value) in [
        ("rope_theta", &global["rope_theta"]),
        ("partial_rotary_factor", if is_shared { share } else { &Value::Null }),
        ("rope_local_base_freq", &rope["sliding_attention"]["rope_theta"]),
    ] {
        if !value.is_null() {
            text.insert(key.into(), value.clone());
        }
    }
    let kind = global.get("rope_type").or(global.get("type")).filter(|kind| *kind != "default");
    if let Some(kind) = kind
        && let Some(scaling) = global.as_object()
    {
        let mut scaling = scaling.clone();
        scaling.insert("type".into(), kind.clone());
        fill(text, "rope_scaling", scaling.into());
    }
}

/// Sets a key that is absent or null.
pub(super) fn fill(text: &mut Object, key: &str, value: Value) {
    if text.get(key).is_none_or(Value::is_null) {
        text.insert(key.into(), value);
    }
}
