//! Reads the text files that commands are given.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use celer::Bytes;

/// Far more than any context holds.
pub(crate) const MAX_TEXT_BYTES: u64 = 64 << 20;

/// A text file, with no byte-order mark and with `\n` for each line end.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_file(path, MAX_TEXT_BYTES)
}

pub(crate) fn read_file(path: &Path, limit: u64) -> Result<String> {
    decode(File::open(path).with_context(|| format!("cannot read {}", path.display()))?, path, limit)
}

pub(crate) fn decode(source: impl Read, name: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    source
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", name.display()))?;
    ensure!(bytes.len() as u64 <= limit, "{} is over the limit of {}", name.display(), Bytes(limit));
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not valid text; save it as UTF-8", name.display());
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
