//! The names that the model answers to.

use axum::http::StatusCode;

use crate::Options;
use crate::error::{Error, Result};
use crate::field::Field;

/// As on the hub, case does not matter.
pub(crate) fn is_served(name: &str, options: &Options) -> bool {
    [&options.name].into_iter().chain(&options.aliases).any(|own| own.eq_ignore_ascii_case(name))
}

/// Refuses a request that names another repository. Any other name is a free label, as many clients can't choose it.
pub(crate) fn check(model: &Field, options: &Options) -> Result<()> {
    let name = model.or("")?.trim();
    let is_repository = name.split_once('/').is_some_and(|(owner, rest)| {
        // A revision may have slashes of its own.
        let repository = rest.split('@').next().unwrap_or_default();
        owner.starts_with(char::is_alphanumeric) && !repository.is_empty() && !repository.contains('/')
    });
    if is_repository && !is_served(name, options) { Err(unknown(options)) } else { Ok(()) }
}

pub(crate) fn unknown(options: &Options) -> Error {
    let complaint = format!(
        "names no model of this server, which has {}; ask for that, or add a name with --alias",
        options.name
    );
    Error::in_field("model", complaint).with_code(StatusCode::NOT_FOUND, "model_not_found")
}
