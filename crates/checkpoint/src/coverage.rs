//! Holds a checkpoint to the rule that every tensor is used, or is known by name to be safe to skip.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use celer_core::{Config, Module};

use crate::files::{Stored, Tensors};
use crate::formats::is_stored;
use crate::names::{in_own_tower, is_in_layer};
use crate::towers::{self, tower_of};

/// The last parts of the names of tensors that say nothing about the weights' values.
const INERT: [&str; 21] = [
    // Calibration for activations and for a KV cache in eight bits. celer keeps both at a higher precision,
    // or finds scales of its own.
    "act_scale",
    "activation_scale",
    "down_proj_activation_scale",
    "gate_up_proj_activation_scale",
    "input_global_scale",
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "k_scale",
    "k_zero_point",
    "kv_scale",
    "prob_scale",
    "q_scale",
    "q_zero_point",
    "v_scale",
    "v_zero_point",
    // Buffers that only repeat what the config says.
    "position_ids",
    "weight_shape",
    // The shifts with which some releases of GPTQModel unpack a word.
    "wf_unsqueeze_neg_one",
    "wf_unsqueeze_zero",
];

/// Tensors that change nothing while they hold only zeros. GPTQ's packers give every projection such a bias,
/// and compressed-tensors has saved such zero points beside symmetric weights.
const INERT_IF_ZERO: [&str; 2] = ["bias", "weight_zero_point"];

/// Modules that only a layer for multi-token prediction has.
const MTP_MODULES: [&str; 4] = ["eh_proj", "enorm", "hnorm", "shared_head"];

/// How many unused tensors an error names after the first.
const MORE_NAMES: usize = 3;

/// Refuses what would go unnoticed in the logits: a lost head, or tensors that nothing has taken.
pub(crate) fn check_coverage(
    tensors: &Tensors,
    module: &Module,
    config: &Config,
    model_type: &str,
) -> Result<()> {
    if module.main().logits().is_some() {
        check_head(tensors, config)?;
    }
    tensors.warn_of_stale_index();

    // A family outside the workspace need not have this key.
    let depth = config.count("num_hidden_layers").unwrap_or(usize::MAX);
    let mtp_layers = mtp_layers(tensors, depth);
    // BERT keeps its own layers under `encoder`, which in another family would be a tower.
    let mut declared = module.declared().iter().map(|(_, declared)| declared.origin.name());
    let is_vision = |name: &str| in_own_tower(name, module).is_some();
    let own_tower = declared.find(|name| is_in_layer(name) && !is_vision(name)).and_then(tower_of);
    let mut skipped = BTreeSet::new();
    let mut unknown = Vec::new();
    for (name, tensor) in tensors.unused() {
        let layer = InLayer::of(name).map(|place| place.layer);
        if let Some(tower) = tower_of(name).filter(|&tower| Some(tower) != own_tower && !is_vision(name)) {
            skipped.insert(tower.to_owned());
        } else if let Some(layer) = layer.filter(|layer| mtp_layers.contains(layer)) {
            skipped.insert(format!("model.layers.{layer}"));
        } else if layer.is_some_and(|layer| layer >= depth) {
            bail!("the checkpoint has {tensor}, but the config's `num_hidden_layers` is {depth}");
        } else if !is_inert(name, tensor) {
            unknown.push(tensor);
        }
    }
    if let [first, others @ ..] = &unknown[..] {
        bail!(
            "a `{model_type}` model with this config has no use for {first}{}, and would give other results \
             than the checkpoint's maker got; check that the config and the weights belong together",
            list_others(others)
        );
    }
    towers::note_skipped("checkpoint", &skipped);
    Ok(())
}

/// A model with no `lm_head` counts as tied if its config does not say. That is unsafe when a shard is
/// missing.
fn check_head(tensors: &Tensors, config: &Config) -> Result<()> {
    let is_tying_assumed = !config.states("tie_word_embeddings") && !config.flag("tie_word_embeddings")?;
    if is_tying_assumed && tensors.may_be_partial() && !is_stored(tensors, "lm_head.weight") {
        return Err(tensors.lacks("lm_head.weight"));
    }
    Ok(())
}

/// The layers past `depth` that predict further tokens. That is how DeepSeek and GLM store their draft heads.
fn mtp_layers(tensors: &Tensors, depth: usize) -> BTreeSet<usize> {
    let mut layers = BTreeSet::new();
    for (name, _) in tensors.unused() {
        if let Some(InLayer { layer, module }) = InLayer::of(name)
            && layer >= depth
            && MTP_MODULES.contains(&module)
        {
            layers.insert(layer);
        }
    }
    layers
}

/// The layer that a tensor is in, and its module within that layer.
struct InLayer<'a> {
    layer: usize,
    module: &'a str,
}

impl<'a> InLayer<'a> {
    fn of(name: &'a str) -> Option<Self> {
        let mut parts = name.strip_prefix("model.layers.")?.split('.');
        Some(Self { layer: parts.next()?.parse().ok()?, module: parts.next()? })
    }
}

fn is_inert(name: &str, tensor: &Stored) -> bool {
    let (module, leaf) = name.rsplit_once('.').unwrap_or(("", name));
    INERT.contains(&leaf)
        || is_rope_table(module, leaf)
        || (INERT_IF_ZERO.contains(&leaf) && tensor.is_zero())
}

/// Older savers kept RoPE's tables. Like transformers, celer computes them from the config.
fn is_rope_table(module: &str, leaf: &str) -> bool {
    let in_rope = module.rsplit('.').next().is_some_and(|last| last.starts_with("rotary_emb"));
    in_rope && (leaf.ends_with("inv_freq") || ["cos_cached", "sin_cached"].contains(&leaf))
}

fn list_others(others: &[&Stored]) -> String {
    let names: Vec<_> = others.iter().take(MORE_NAMES).map(|tensor| format!("`{}`", tensor.name())).collect();
    match others.len() {
        0 => String::new(),
        1..=MORE_NAMES => format!(" (nor for {})", names.join(", ")),
        count => format!(" (nor for {} and {} more)", names.join(", "), count - MORE_NAMES),
    }
}
