//! From a model's name to its checkpoint. What the first files show decides which others are fetched.

use std::path::Path;

use anyhow::Result;
use celer_checkpoint::{Checkpoint, Companions, Projector};
use celer_hub::{Files, Located};

use super::vision;
use crate::LoadOptions;

/// The checkpoint that a [`Loader`](crate::Loader) with these options would run. It is for the command, and is not
/// part of the stable interface.
#[doc(hidden)]
pub fn open_checkpoint(model: &Path, options: &LoadOptions) -> Result<Checkpoint> {
    let checkpoint = open(locate(model, Files::Model, options).inspect(Located::note_choice)?, options)?;
    if model.exists() {
        return Ok(checkpoint);
    }
    if checkpoint.pipeline().is_some() {
        return open(locate(model, Files::Pipeline, options)?, options);
    }
    if !vision::is_wanted(options) || options.synthetic || !may_lack_vision_files(&checkpoint)? {
        return Ok(checkpoint);
    }
    match locate(model, Files::Vision, options) {
        Ok(located) if located.projector.is_some() || located.path.is_dir() => open(located, options),
        Ok(_) => Ok(checkpoint),
        Err(error) => {
            tracing::warn!("{error:#}");
            Ok(checkpoint)
        }
    }
}

/// A download leaves these out until a picture may come.
fn may_lack_vision_files(checkpoint: &Checkpoint) -> Result<bool> {
    Ok(checkpoint.may_lack_projector() || !checkpoint.has_processor() && checkpoint.has_tower(false)?)
}

/// Where a model is. It is downloaded unless it is local or cached.
pub(super) fn locate(model: &Path, files: Files, options: &LoadOptions) -> Result<Located> {
    crate::hub(&options.settings).locate(model, if options.synthetic { Files::Config } else { files })
}

fn open(located: Located, options: &LoadOptions) -> Result<Checkpoint> {
    let projector = match (options.projector.clone(), located.projector) {
        (Some(named), _) => Projector::Named(named),
        _ if !vision::is_wanted(options) => Projector::None,
        (None, Some(published)) => Projector::Published(published),
        (None, None) => Projector::Beside,
    };
    Checkpoint::open_for(
        located.path,
        options.task,
        &Companions { projector, parameters: located.parameters },
    )
}
