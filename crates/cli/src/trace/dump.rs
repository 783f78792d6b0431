//! Writes logits as safetensors a row at a time, since all of them may not fit in memory.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempPath;

use crate::stop;

/// The key, in the header's metadata, of the format's version.
const FORMAT_KEY: &str = "celer_logits";

pub(super) struct Dump {
    path: PathBuf,
    /// A device or a pipe has none, and is written directly.
    partial: Option<Partial>,
    file: File,
}

/// A file that takes the place of another only once it is whole. Dropping it deletes it.
struct Partial {
    path: TempPath,
    target: PathBuf,
}

impl Dump {
    /// Whether the file at `path` is one that this command wrote.
    pub(super) fn is_at(path: &Path) -> bool {
        let start = format!(r#"{{"__metadata__":{{"{FORMAT_KEY}":"#);
        let mut bytes = vec![0; size_of::<u64>() + start.len()];
        path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut bytes)).is_ok()
            && bytes.ends_with(start.as_bytes())
    }

    pub(super) fn create(path: PathBuf, tokens: &[u32], vocab: usize) -> Result<Self> {
        let (file, partial) = open(&path).with_context(|| format!("cannot write {}", path.display()))?;
        if let Some(partial) = &partial {
            let unfinished = partial.path.to_path_buf();
            stop::on_signal(move || {
                _ = fs::remove_file(unfinished);
                notice!("error: it was stopped");
                std::process::exit(1);
            })?;
        }
        let mut dump = Self { path, partial, file };

        let (positions, middle) = (tokens.len(), size_of_val(tokens));
        let end = middle + positions * vocab * size_of::<f32>();
        let header = json!({
            "__metadata__": {FORMAT_KEY: "1"},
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
        let Some(Partial { path, target }) = self.partial else { return Ok(()) };
        let renamed = self.file.sync_all().and_then(|()| Ok(path.persist(target)?));
        renamed.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write(&mut self, bytes: impl Iterator<Item = u8>) -> Result<()> {
        let written = self.file.write_all(&bytes.collect::<Vec<_>>());
        written.with_context(|| {
            format!("cannot write {}; free some space or choose another place", self.path.display())
        })
    }
}

fn open(path: &Path) -> io::Result<(File, Option<Partial>)> {
    // A symbolic link stays, and the file behind it is replaced.
    let target = match path.canonicalize() {
        Ok(real) if real.is_file() => real,
        Err(_) if !path.is_symlink() => std::path::absolute(path)?,
        _ => return Ok((File::create(path)?, None)),
    };
    let folder = target.parent().ok_or(io::ErrorKind::InvalidInput)?;
    // The umask narrows these, as it does for any new file.
    let permissions = Permissions::from_mode(0o666);
    let staged = tempfile::Builder::new()
        .prefix("logits.partial-celer-")
        .permissions(permissions)
        .tempfile_in(folder)?;
    let (file, path) = staged.into_parts();
    Ok((file, Some(Partial { path, target })))
}
