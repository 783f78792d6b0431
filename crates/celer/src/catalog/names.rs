//! The names that a model has by itself.

use std::path::Path;

const OLLAMA: &str = "ollama:";

/// A folder goes first by its own name, so that clients don't learn where it is.
pub(super) fn of_model(model: &Path) -> Vec<String> {
    let given = model.to_string_lossy().into_owned();
    let mut names = Vec::new();
    if model.exists()
        && let Ok(folder) = std::path::absolute(model)
    {
        names.extend(folder.iter().next_back().map(|name| name.to_string_lossy().into_owned()));
        let is_file = folder.extension().is_some_and(|end| end == "gguf");
        let stem = folder.file_stem().map(|stem| stem.to_string_lossy().into_owned());
        names.extend(if is_file { stem } else { repository_of(&folder) });
        names.push(given);
    } else {
        names.push(given.clone());
        let whole = given.strip_prefix(OLLAMA).unwrap_or(&given);
        let shortened = whole.rmatch_indices([':', '@']).map(|(end, _)| &whole[..end]);
        names.extend([whole].into_iter().chain(shortened).filter(|&name| name != given).map(str::to_owned));
    }
    names
}

/// A model of Ollama's goes by the name that Ollama's clients have for it.
pub(super) fn of_cached(model: &str) -> Vec<String> {
    let mut names = of_model(Path::new(model));
    if model.starts_with(OLLAMA) {
        names.swap(0, 1);
    }
    names
}

/// A folder is often kept under its owner's name, or is a snapshot in the hub's cache.
fn repository_of(folder: &Path) -> Option<String> {
    let parts = Vec::from_iter(folder.iter().map(|part| part.to_string_lossy()));
    match &parts[..] {
        [.., cached, snapshots, _commit] if snapshots == "snapshots" => {
            cached.strip_prefix("models--").map(|repository| repository.replacen("--", "/", 1))
        }
        [.., owner, name] => Some(format!("{owner}/{name}")),
        _ => None,
    }
}
