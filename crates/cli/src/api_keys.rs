//! Gathers the server's API keys. No error here quotes one.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use celer_server::ApiKey;

use crate::files;

/// Keys with commas between them.
pub(crate) fn from_list(list: &str) -> Result<Vec<ApiKey>> {
    list.split(',').map(str::parse).collect()
}

pub(crate) fn from_file(path: &Path) -> Result<Vec<ApiKey>> {
    let keys = files::read_text(path).and_then(|text| from_lines(&text));
    keys.with_context(|| format!("can't read API keys from {}", path.display()))
}

fn from_lines(text: &str) -> Result<Vec<ApiKey>> {
    let mut keys = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        keys.extend(from_line(line).with_context(|| format!("line {number} is not one key"))?);
    }
    ensure!(!keys.is_empty(), "it holds none");
    Ok(keys)
}

/// A line that could mean something other than one key is refused.
fn from_line(line: &str) -> Result<Option<ApiKey>> {
    let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
    let Some(key) = words.next() else { return Ok(None) };
    ensure!(words.next().is_none(), "it has several words; put ` #` before a comment");
    ensure!(!key.contains([',', '"', '\'']), "it has a comma or a quote; write one bare key on each line");
    let is_assignment = key.split_once('=').is_some_and(|(name, _)| name.ends_with("_KEY"));
    ensure!(!is_assignment, "it sets a variable; write only the key");
    key.parse().map(Some)
}
