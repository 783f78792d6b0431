//! Gemma 4's vision. Every picture is scaled to about the same number of tokens, in its own shape. Most models read it
//! with a [`tower`], and the unified ones hand its patches almost straight to the text model.

mod processor;
mod tower;
mod unified;

use celer_core::ops;
use celer_core::{
    Declared, Derived, Graph, TileMask, Tower, TowerArchitecture, Value, VisionConfig, Weights, inventory,
};
use celer_layers::{Norm, Result, learned_positions, linear};

const MODEL_DEFAULTS: &str = r#"{"image_token_id": 258880}"#;
const PROJECTOR: &str = "embed_vision";

inventory::submit!(TowerArchitecture {
    model_types: &["gemma4"],
    model_defaults: MODEL_DEFAULTS,
    tower_defaults: tower::DEFAULTS,
    processor_defaults: processor::DEFAULTS,
    prefixes: &[(tower::MODULE, tower::MODULE), (PROJECTOR, PROJECTOR)],
    tower: |config| {
        let (patch, merge) = (config.tower.count("patch_size")?, config.tower.count("pooling_kernel_size")?);
        fit(config, patch, merge, TileMask::BothWaysInWindows)
    },
    processor: |config, tower| processor::read(config, tower).map(processor::centred_on_zero),
    build: |g, config, tower, patches| {
        let x = tower::apply(g, &config.tower, tower, patches)?;
        project(g, config, x)
    },
});

inventory::submit!(TowerArchitecture {
    model_types: &["gemma4_unified"],
    model_defaults: MODEL_DEFAULTS,
    tower_defaults: unified::DEFAULTS,
    processor_defaults: processor::DEFAULTS,
    prefixes: &unified::PREFIXES,
    tower: |config| {
        let patch = config.tower.count("patch_size")? * config.tower.count("pooling_kernel_size")?;
        fit(config, patch, 1, TileMask::BothWays)
    },
    processor: processor::read,
    build: |g, config, _, patches| {
        let x = unified::apply(g, &config.tower, patches)?;
        project(g, config, x)
    },
});

/// `bidirectional` is the mask if the config asks for one that is not causal.
fn fit(config: &VisionConfig, patch: usize, merge: usize, bidirectional: TileMask) -> Result<Tower> {
    let looks_ahead =
        config.text.get::<String>("use_bidirectional_attention").is_ok_and(|what| what == "vision");
    Ok(Tower {
        mask: if looks_ahead { bidirectional } else { TileMask::Causal },
        looked_up_as: Some(config.text.optional("pad_token_id")?.unwrap_or(0)),
        ..Tower::new(patch, merge, config.placeholder()?)
    })
}

fn project(g: &mut Graph, config: &VisionConfig, x: Value) -> Result<Vec<Value>> {
    let x = Norm::new(&config.tower)?.weightless(g, x, g.shape(x).width)?;
    let module = Weights::default().at(PROJECTOR).at("embedding_projection");
    Ok(vec![linear(g, x, module, config.text.width("hidden_size")?, false)?])
}

/// Adds to each patch one row of `table` for its column, and another for its row.
fn add_positions(
    g: &mut Graph,
    x: Value,
    table: Declared,
    [by_column, by_row]: [Derived; 2],
) -> Result<Value> {
    let columns = learned_positions(g, table.clone(), by_column)?;
    let rows = learned_positions(g, table, by_row)?;
    let positions = g.op(ops::ADD, [columns, rows], 1.0)?;
    g.op(ops::ADD, [positions, x], 1.0)
}
