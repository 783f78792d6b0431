//! `celer pull`, `list` and `rm`: the Hugging Face cache.

use anyhow::Result;
use celer::{Bytes, Settings};
use celer_hub::Hub;

pub(crate) fn pull(model: &str, settings: &Settings) -> Result<()> {
    outln!("{}", celer::hub(settings).pull(model)?.display())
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
        let remark = if model.complete { "" } else { " (incomplete)" };
        outln!("{:width$}  {size:>10}  {revisions}{remark}", model.name)?;
    }
    Ok(())
}

pub(crate) fn remove(model: &str, settings: &Settings) -> Result<()> {
    outln!("removed {model}, freeing {}", Bytes(Hub::new(&settings.hub).remove(model)?))
}
