//! The unified models have no tower. Each patch is as large as a token, and is only projected and told its place.

use celer_core::{Config, Declared, Derived, Graph, Value, Weights};
use celer_layers::{LayerNorm, Result, linear};

use super::{PROJECTOR, add_positions};

const MODULE: &str = "vision_embedder";
/// That of torch's LayerNorm.
const NORM: LayerNorm = LayerNorm { eps: 1e-5, bias: true };

pub(super) const DEFAULTS: &str = r#"{"mm_embed_dim": 3840, "mm_posemb_size": 1120, "patch_size": 16,
    "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}"#;

/// transformers keeps both modules under the projector's name, where the published checkpoints have them apart.
pub(super) const PREFIXES: [(&str, &str); 4] = [
    (MODULE, MODULE),
    ("embed_vision.embedding_projection", "embed_vision.embedding_projection"),
    ("embed_vision.multimodal_embedder", PROJECTOR),
    (PROJECTOR, MODULE),
];

pub(super) fn apply(g: &mut Graph, config: &Config, patches: Value) -> Result<Value> {
    let w = Weights::default().at(MODULE);
    let (hidden, places) = (config.width("mm_embed_dim")?, config.width("mm_posemb_size")?);
    let x = NORM.apply(g, patches, w.at("patch_ln1"))?;
    let x = linear(g, x, w.at("patch_dense"), hidden, true)?;
    let x = NORM.apply(g, x, w.at("patch_ln2"))?;

    let count = 2 * places;
    let table = Declared::matrix(count, hidden, w.at("pos_embedding").tensor(&[places, 2, hidden]));
    let by_column = Derived::GridIds { first: 0, per_row: 0, per_column: 2, count };
    let by_row = Derived::GridIds { first: 1, per_row: 2, per_column: 0, count };
    let x = add_positions(g, x, table, [by_column, by_row])?;
    NORM.apply(g, x, w.at("pos_norm"))
}
