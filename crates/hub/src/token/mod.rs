//! Finds the user's token where `huggingface_hub` finds it.

mod oauth;
mod stored;

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Result, ensure};
use celer_env_config::{Hub, Secret};
use ureq::Agent;

/// The token to send: the environment's, or else the one that `hf auth login` saved.
pub(crate) fn find(settings: &Hub, agent: &Agent) -> Result<Option<Secret>> {
    if settings.anonymous {
        return Ok(None);
    }
    let token =
        settings.token.as_ref().and_then(|token| clean(token.expose())).or_else(|| saved(settings, agent));
    ensure!(
        token.iter().flat_map(|token| token.expose().chars()).all(|c| c.is_ascii_graphic()),
        "the Hugging Face token has spaces or odd characters in it; check HF_TOKEN or log in again"
    );
    Ok(token)
}

/// A public model needs no token, so trouble with the saved one is only a warning.
fn saved(settings: &Hub, agent: &Agent) -> Option<Secret> {
    let path = settings.token_path.clone().or_else(|| Some(settings.home.as_ref()?.join("token")))?;
    let token = read(&path).unwrap_or_else(|error| {
        tracing::warn!("cannot read the Hugging Face token in {} ({error}), so none is sent", path.display());
        None
    })?;
    let login = oauth::Login { agent, endpoint: &settings.endpoint, token_path: &path };
    Some(login.keep_fresh(&token).unwrap_or_else(|error| {
        tracing::warn!("cannot refresh the saved Hugging Face token: {error:#}");
        token
    }))
}

fn read(path: &Path) -> io::Result<Option<Secret>> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        text => Ok(clean(&text?)),
    }
}

fn clean(text: &str) -> Option<Secret> {
    let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(text.as_bytes());
    let token = text.replace(['\r', '\n'], "");
    Some(token.trim()).filter(|token| !token.is_empty()).map(Secret::new)
}
