//! Finds a model's projector among the files beside it. People keep many models in one folder, so a name is not enough.

use std::path::{Path, PathBuf};

use celer_gguf_file::{Gguf, Metadata};

use super::Kind;
use crate::keys::Keys;

/// The types that a projector's name may have, with the best first.
const TYPES: [&str; 4] = ["bf16", "f16", "f32", "q8_0"];

/// The best of the projectors that fit the model. If some have the model's own `general.name`, only those count.
pub(super) fn find(model: &Path, text: Keys) -> Option<PathBuf> {
    let folder = std::path::absolute(model).ok()?.parent()?.to_owned();
    let name_of = |metadata: &Metadata| metadata.optional::<String>("general.name").ok().flatten();
    let mut fitting = Vec::new();
    for entry in folder.read_dir().ok()?.flatten() {
        let file_name = entry.file_name().to_string_lossy().to_lowercase();
        if !file_name.contains("mmproj") || !file_name.ends_with(".gguf") || file_name.starts_with('.') {
            continue;
        }
        match Gguf::open(&entry.path()) {
            Ok(Gguf { metadata, .. }) if Kind::of(&metadata, text).is_ok() => {
                let rank = TYPES.iter().position(|kind| file_name.contains(kind)).unwrap_or(TYPES.len());
                fitting.push((rank, entry.path(), name_of(&metadata)));
            }
            Ok(_) => {}
            Err(error) => tracing::warn!("{error:#}"),
        }
    }
    let own_name = name_of(text.metadata);
    if fitting.iter().any(|(.., name)| *name == own_name) {
        fitting.retain(|(.., name)| *name == own_name);
    }
    let (_, best, name) = fitting.iter().min()?;
    if fitting.iter().any(|(.., other)| other != name) {
        tracing::warn!("several models' vision towers fit {}; name its own with --mmproj", model.display());
        return None;
    }
    tracing::info!("using the vision tower in {}", best.display());
    Some(best.clone())
}
