//! The parts of a checkpoint that text does not pass through, and that are skipped as a whole unless they are the
//! model's [vision tower](crate::vision).

use std::collections::BTreeSet;

/// Words in the name of a top-level module that reads or writes another medium, joins such a module to the
/// text model, or drafts tokens.
const WORDS: [&str; 15] = [
    "acoustic",
    "aligner",
    "audio",
    "connector",
    "encoder",
    "image",
    "medusa",
    "merger",
    "mtp",
    "projector",
    "resampler",
    "speech",
    "video",
    "vision",
    "visual",
];

/// Such modules whose names have none of those words: Janus's, InternVL's and MiniCPM-V's.
const NAMES: [&str; 5] = ["generation_embeddings", "generation_head", "vqmodel", "mlp1", "vpm"];

/// The tower that holds the tensor or module with this canonical name, if the text model does not.
pub(crate) fn tower_of(name: &str) -> Option<&str> {
    let top = name.strip_prefix("model.").unwrap_or(name).split('.').next()?;
    Some(top).filter(|top| is_tower(top))
}

/// Whether one part of a name is that of a tower.
pub(crate) fn is_tower(module: &str) -> bool {
    NAMES.contains(&module) || module.split('_').any(|word| WORDS.contains(&word))
}

/// Says once which towers of a checkpoint or an adapter were skipped.
pub(crate) fn note_skipped(owner: &str, towers: &BTreeSet<String>) {
    if !towers.is_empty() {
        let names: Vec<_> = towers.iter().map(|name| format!("`{name}`")).collect();
        tracing::info!("skipped the {owner}'s {}, which will not be run", names.join(", "));
    }
}
