//! Reading the files that commands are given.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use celer::Bytes;
use safetensors::{Dtype, SafeTensors};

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

/// Tokens, and the logits that follow each: what `logit-trace --dump` writes and the reference cases hold.
pub(crate) struct Logits {
    pub(crate) tokens: Vec<u32>,
    pub(crate) rows: Vec<Vec<f32>>,
}

impl Logits {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let read = || {
            let bytes = fs::read(path)?;
            let file = SafeTensors::deserialize(&bytes)?;
            let (tokens, logits) = (file.tensor("tokens")?, file.tensor("logits")?);
            let fits =
                matches!((tokens.shape(), logits.shape()), ([count], [rows @ (1..), (1..)]) if count == rows);
            ensure!(
                fits && (tokens.dtype(), logits.dtype()) == (Dtype::I32, Dtype::F32),
                "`tokens` must be int32 [positions], and `logits` float32 [positions, vocab]"
            );
            let rows = logits.data().as_chunks().0.chunks(logits.shape()[1]);
            Ok(Self {
                tokens: tokens.data().as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
                rows: rows.map(|row| row.iter().copied().map(f32::from_le_bytes).collect()).collect(),
            })
        };
        read().with_context(|| format!("cannot read logits from {}", path.display()))
    }
}
