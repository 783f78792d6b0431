//! The config of a quantized copy. mlx-lm has defaults of its own and reads only the older spellings, so
//! everything that the model depends on is stated outright.

use anyhow::Result;
use celer_core::{Format, Module, TowerArchitecture, ops};
use serde_json::{Value, json};

use super::older_keys::{fill, use_older_family_keys, use_older_rope_keys, use_older_tower_keys};
use super::shard::Entry;
use crate::checkpoint::Checkpoint;
use crate::json::{self, Object};
use crate::names::{in_own_tower, module_of};
use crate::quantization::Quantization;

/// Text models that mlx-lm knows only inside their multimodal wrapper.
const ALWAYS_WRAPPED: [&str; 6] = [
    "gemma4_unified_text",
    "muse_glimmer_text",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
];
/// Families for which mlx-lm always wants a head of its own.
const NEVER_TIED: [&str; 8] = [
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "gpt_oss",
    "nemotron_h",
    "qwen3_vl_moe",
];
/// Wrappers whose `language_model` has the layers themselves in mlx-vlm, and no `model` that holds them.
const BARE_TEXT_MODELS: [&str; 2] = ["idefics3", "smolvlm"];
const HEAD: &str = "lm_head.weight";
/// mlx-lm writes its settings under both of these keys.
const QUANTIZATION_KEYS: [&str; 2] = ["quantization", "quantization_config"];

/// Returns the new config, and makes the entries agree with it.
pub(super) fn convert(
    source: &Checkpoint,
    module: &Module,
    to: Quantization,
    entries: &mut Vec<Entry>,
) -> Result<Object> {
    let mut file = source.file.clone();
    if ALWAYS_WRAPPED.contains(&source.model_type()) {
        let wrapper = source.model_type().trim_end_matches("_text");
        file =
            Object::from_iter([("model_type".into(), wrapper.into()), ("text_config".into(), file.into())]);
    }
    let mut tied = !entries.iter().any(|entry| entry.name == HEAD);
    let is_never_tied = NEVER_TIED.contains(&source.model_type());
    // mlx-vlm wants a stored head for Gemma 3. The config still ties it, so that celer holds only one copy.
    let wants_a_copy = module.vision.is_some() && source.model_type() == "gemma3";
    if tied && (is_never_tied || wants_a_copy) {
        let table = entries.iter().find(|entry| entry.name.starts_with("model.embed")).cloned();
        entries.extend(table.map(|table| Entry { name: HEAD.into(), ..table }));
        tied = !is_never_tied;
    }
    if source.model_type() == "nemotron_h" {
        for entry in entries.iter_mut() {
            entry.name = entry.name.replacen("model.", "backbone.", 1);
        }
    }
    if let Some(Value::Object(text)) = file.get_mut("text_config") {
        spell_out(text, source, module, tied)?;
        let vocab_size = text.get("vocab_size").cloned().unwrap_or_default();
        file.insert("vocab_size".into(), vocab_size);
        file.insert("tie_word_embeddings".into(), tied.into());
        describe_towers(&mut file, source, module)?;
        let is_bare = module.vision.is_some() && BARE_TEXT_MODELS.contains(&source.model_type());
        for entry in entries.iter_mut().filter(|entry| in_own_tower(&entry.name, module).is_none()) {
            let name = entry.name.strip_prefix("model.").filter(|_| is_bare).unwrap_or(&entry.name);
            entry.name = format!("language_model.{name}");
        }
    } else if source.generates() {
        spell_out(&mut file, source, module, tied)?;
    }

    let section = quantization_section(to, entries);
    for key in QUANTIZATION_KEYS {
        file.insert(key.into(), section.clone());
    }
    Ok(file)
}

/// Leaves the settings of just the tower that is written, since mlx-vlm builds every tower that has any.
fn describe_towers(file: &mut Object, source: &Checkpoint, module: &Module) -> Result<()> {
    let Some(family) = TowerArchitecture::find(source.model_type()).filter(|_| module.vision.is_some())
    else {
        file.shift_remove("vision_config");
        return Ok(());
    };
    file.entry("audio_config").and_modify(|settings| *settings = Value::Null);
    if let Some(Value::Object(tower)) = file.get_mut("vision_config") {
        json::parse(family.tower_defaults.as_bytes())?
            .into_iter()
            .for_each(|(key, value)| fill(tower, &key, value));
    }
    use_older_tower_keys(file, source.model_type());
    Ok(())
}

/// The default setting, with an entry for each module whose setting differs.
fn quantization_section(default: Quantization, entries: &[Entry]) -> Value {
    let mut section = describe(default);
    for entry in entries {
        if let Format::Quantized(format) = entry.weight.format
            && let Some(own) = Quantization::of(format)
            && own != default
        {
            section[module_of(&entry.name)] = describe(own);
        }
    }
    section
}

fn describe(setting: Quantization) -> Value {
    json!({"group_size": setting.group, "bits": setting.bits, "mode": setting.mode.to_string()})
}

/// States in a text model's config all that its family's defaults and its shapes imply.
fn spell_out(text: &mut Object, source: &Checkpoint, module: &Module, tied: bool) -> Result<()> {
    let mut implied = json::parse(source.family.defaults.as_bytes())?;
    for key in QUANTIZATION_KEYS {
        text.shift_remove(key);
    }
    text.insert("tie_word_embeddings".into(), tied.into());

    if let Some(rope) = text.get("rope_parameters").or(implied.get("rope_parameters")).cloned() {
        use_older_rope_keys(text, &rope);
    }
    use_older_family_keys(text, source.model_type());
    implied.shift_remove("rope_parameters");
    implied.shift_remove("num_experts");
    let experts = module.nodes().find_map(|node| match node.attrs(ops::MATMUL)?.stack {
        ops::Stack::PerExpert(experts) => Some(experts),
        _ => None,
    });
    if let Some(experts) = experts {
        implied.insert("num_experts".into(), experts.into());
        implied.insert("num_local_experts".into(), experts.into());
    }
    // A list of layer types stands in for the period that mlx-lm wants.
    let types = text.get("layer_types").and_then(Value::as_array);
    if let Some(first) = types.and_then(|types| types.iter().position(|kind| kind == "full_attention")) {
        for key in ["sliding_window_pattern", "full_attention_interval"] {
            implied.entry(key).and_modify(|period| *period = (first + 1).into());
        }
    }
    if let Some(cache) =
        module.states.paged.first().filter(|cache| cache.layout.head_width() == 2 * cache.layout.key_dim)
    {
        fill(text, "head_dim", cache.layout.key_dim.into());
        fill(text, "num_key_value_heads", cache.layout.heads.into());
    }
    for key in ["attention_bias", "mlp_bias"] {
        implied.entry(key).or_insert(false.into());
    }
    implied.insert("rope_scaling".into(), Value::Null);
    // Null is left alone, as it may turn something off.
    implied.retain(|key, _| !text.contains_key(key));
    text.extend(implied);
    Ok(())
}
