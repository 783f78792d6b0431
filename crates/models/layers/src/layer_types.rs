//! The lists with which a config tells its layers apart.

use anyhow::{Result, ensure};
use celer_core::Config;
use serde::de::DeserializeOwned;

pub(crate) const FULL: &str = "full_attention";
pub(crate) const SLIDING: &str = "sliding_attention";

/// The list under `key`, which must have an element for each layer. Without it, `usual` decides from the layer's
/// index.
pub fn per_layer<T: DeserializeOwned>(
    config: &Config,
    key: &str,
    usual: impl Fn(usize) -> T,
) -> Result<Vec<T>> {
    let depth = config.count("num_hidden_layers")?;
    let Some(list) = config.optional::<Vec<T>>(key)? else { return Ok((0..depth).map(usual).collect()) };
    ensure!(
        list.len() == depth,
        "the config's `{key}` lists {} layers, but `num_hidden_layers` is {depth}",
        list.len()
    );
    Ok(list)
}

/// For each layer, whether `layer_types` calls it `kind` rather than `full_attention`. Without that list,
/// `usual` decides from the layer's index.
pub fn layer_types(config: &Config, kind: &str, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    either(config, "layer_types", [kind, FULL], usual)
}

/// Each layer's sliding window. Without `layer_types`, `slides` says which layers have one.
pub fn windows(config: &Config, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
    let window = |slides| if slides { config.maybe("sliding_window", Config::length) } else { Ok(None) };
    layer_types(config, SLIDING, slides)?.into_iter().map(window).collect()
}

/// For each layer, whether it has experts. Without `mlp_layer_types`, all but the first `dense_layers` do.
pub fn sparse_layers(config: &Config, dense_layers: usize) -> Result<Vec<bool>> {
    either(config, "mlp_layer_types", ["sparse", "dense"], |index| index >= dense_layers)
}

/// The same in Qwen's spelling, which is a step and a list of exceptions.
pub fn stepped_sparse_layers(config: &Config) -> Result<Vec<bool>> {
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?;
    let step = config.count("decoder_sparse_step")?;
    let is_sparse = |index: usize| (index + 1).is_multiple_of(step) && !dense_layers.contains(&index);
    Ok((0..config.count("num_hidden_layers")?).map(is_sparse).collect())
}

/// For each layer, whether the list under `key` gives it the first of two types.
fn either(config: &Config, key: &str, types: [&str; 2], usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    let [first, second] = types;
    let list = per_layer(config, key, |index| if usual(index) { first } else { second }.to_owned())?;
    let is_first = |found: &String| {
        let current = current_name(found);
        ensure!(
            types.contains(&current),
            "the config's `{key}` has `{found}`, but this family has only `{first}` and `{second}`"
        );
        Ok(current == first)
    };
    list.iter().map(is_first).collect()
}

/// transformers has renamed some layer types since models were published with them.
pub fn current_name(layer_type: &str) -> &str {
    match layer_type {
        "mamba" => "linear_attention",
        "attention" | "indexed_attention" => FULL,
        current => current,
    }
}
