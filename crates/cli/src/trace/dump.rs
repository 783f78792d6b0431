//! Writes logits as safetensors a row at a time, since all of them may not fit in memory.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

pub(super) struct Dump {
    path: PathBuf,
    /// Where it is written until it is whole. A device or a pipe is written directly.
    partial: Option<PathBuf>,
    file: File,
}

impl Dump {
    pub(super) fn create(path: PathBuf, tokens: &[u32], vocab: usize) -> Result<Self> {
        let direct = path.symlink_metadata().is_ok_and(|existing| !existing.is_file());
        let partial = (!direct).then(|| path.with_added_extension(format!("{}.partial", std::process::id())));
        let file = File::create(partial.as_ref().unwrap_or(&path));
        let mut dump =
            Self { file: file.with_context(|| format!("cannot write {}", path.display()))?, path, partial };

        let (positions, middle) = (tokens.len(), size_of_val(tokens));
        let end = middle + positions * vocab * size_of::<f32>();
        let header = json!({
            "__metadata__": {"celer_logits": "1"},
            "tokens": {"dtype": "I32", "shape": [positions], "data_offsets": [0, middle]},
            "logits": {"dtype": "F32", "shape": [positions, vocab], "data_offsets": [middle, end]},
        });
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        dump.write((header.len() as u64).to_le_bytes().into_iter().chain(header))?;
        dump.write(tokens.iter().flat_map(|token| token.to_le_bytes()))?;
        Ok(dump)
    }

    pub(super) fn push(&mut self, logits: &[f32]) -> Result<()> {
        self.write(logits.iter().flat_map(|logit| logit.to_le_bytes()))
    }

    pub(super) fn finish(self) -> Result<()> {
        let renamed = self.partial.as_ref().map_or(Ok(()), |partial| fs::rename(partial, &self.path));
        renamed.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write(&mut self, bytes: impl Iterator<Item = u8>) -> Result<()> {
        let written = self.file.write_all(&bytes.collect::<Vec<_>>());
        written.with_context(|| {
            format!("cannot write {}; free some space or choose another place", self.path.display())
        })
    }
}

impl Drop for Dump {
    fn drop(&mut self) {
        _ = self.partial.as_ref().map(fs::remove_file);
    }
}
