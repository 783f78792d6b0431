//! The prompt of a request that fills in the middle of a file, which three APIs can ask for.

use celer::Infill;

use crate::error::{Error, Result};
use crate::field::Field;
use crate::service::Service;

pub(super) struct Prompt {
    pub(super) ids: Vec<u32>,
    /// What ends the reply, beside the model's end tokens.
    pub(super) stop_tokens: Vec<u32>,
}

/// `asker` is the field that makes this a request of its kind.
pub(super) fn prompt(infill: &Infill, asker: &Field, service: &Service) -> Result<Prompt> {
    service.check_size(&[infill.prefix, infill.suffix])?;
    let request = service.model.prompter().infill(infill);
    let request =
        request.map_err(|error| Error::in_field(asker.path(), format!("can't be used: {error:#}")))?;
    Ok(Prompt { ids: request.prompt, stop_tokens: request.stop_tokens })
}
