//! `celer pull`, `list` and `rm`: the Hugging Face cache, and what Ollama's store has.

use anyhow::Result;
use celer::{Bytes, Settings};
use celer_checkpoint::{Checkpoint, Companions};
use celer_hub::{Files, Hub};

pub(crate) fn pull(model: &str, settings: &Settings) -> Result<()> {
    let hub = celer::hub(settings);
    let path = hub.pull(model)?;
    // Only a GGUF file's own header tells whether it has any use for the repository's vision tower.
    if path.is_file() {
        match Checkpoint::open_for(&path, None, &Companions::NONE) {
            Ok(checkpoint) if checkpoint.may_lack_projector() => drop(hub.locate(model, Files::Vision)?),
            Ok(_) => {}
            Err(error) => tracing::warn!("the model will not run: {error:#}"),
        }
    }
    outln!("{}", path.display())
}

pub(crate) fn list(settings: &Settings) -> Result<()> {
    let models = Hub::new(&settings.hub).list()?;
    if models.is_empty() {
        tracing::info!("the cache has no models; `celer pull owner/name` adds one");
    }
    let width = models.iter().map(|model| model.name.len()).max().unwrap_or(0);
    for model in &models {
        let size = Bytes(model.bytes).to_string();
        let revisions = model.revisions.join(", ");
        let types =
            if model.types.is_empty() { String::new() } else { format!(" ({})", model.types.join(", ")) };
        let remark = if model.complete { "" } else { " (incomplete)" };
        outln!("{}", format!("{:width$}  {size:>10}  {revisions}{types}{remark}", model.name).trim_end())?;
    }
    Ok(())
}

pub(crate) fn remove(model: &str, settings: &Settings) -> Result<()> {
    let hub = Hub::new(&settings.hub);
    let full_name = hub.resolve(model.as_ref()).unwrap_or_else(|_| model.into());
    outln!("removed {}, freeing {}", full_name.display(), Bytes(hub.remove(model)?))
}
