//! The hub, set to download only the models that can run.

use std::path::Path;

use anyhow::Result;
use celer_checkpoint::Checkpoint;
use celer_hub::Hub;

use crate::Settings;

/// The Hugging Face hub and its cache. It refuses a model that can't run before it fetches the weights.
pub fn hub(settings: &Settings) -> Hub {
    Hub::new(&settings.hub).with_config_check(check_config)
}

/// Sizing a model takes all that its config can tell: its family, its graph and each weight's format.
fn check_config(config: &Path) -> Result<()> {
    Checkpoint::open(config)?.summary(None).map(drop)
}
