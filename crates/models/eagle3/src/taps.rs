//! Which of the model's layers a head reads.

use anyhow::{Context, ensure};
use celer_core::{Config, Target, Value};
use celer_layers::Result;

const LAYERS_KEY: &str = "eagle_aux_hidden_state_layer_ids";

/// The residual stream at each depth that the head was trained on, from the lowest.
pub(crate) fn model_states(config: &Config, target: &Target) -> Result<Vec<Value>> {
    let inputs = &target.taps.layer_inputs;
    let depth = inputs.len();
    ensure!(depth > 0, "this family of models does not show its layers to a draft head");
    let mut layers = stated_layers(config)?.unwrap_or(vec![2, depth / 2, depth.saturating_sub(3)]);
    layers.sort_unstable();
    let input_of = |layer: usize| {
        let found = inputs.get(layer).copied();
        found
            .with_context(|| format!("it reads the input of layer {layer}, but the model has {depth} layers"))
    };
    layers.into_iter().map(input_of).collect()
}

/// vLLM's configs list the layers whose inputs are read. SpecForge's and ModelOpt's list, in `eagle_config`, the layers
/// whose outputs are.
fn stated_layers(config: &Config) -> Result<Option<Vec<usize>>> {
    if let Some(layers) = config.optional(LAYERS_KEY)? {
        return Ok(Some(layers));
    }
    let section = config.section("eagle_config")?.unwrap_or_default();
    section.only("use_aux_hidden_state", true)?;
    let layers: Option<Vec<usize>> = section.optional(LAYERS_KEY)?;
    Ok(layers.map(|layers| layers.into_iter().map(|layer| layer.saturating_add(1)).collect()))
}
