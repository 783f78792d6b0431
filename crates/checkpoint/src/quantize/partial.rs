//! A folder that is written under another name, and takes its own only when it is whole.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// Dropping it deletes the folder.
pub(super) struct Partial {
    folder: TempDir,
    target: PathBuf,
    /// The system lets go of it however the process ends, so a folder with no lock has no writer.
    _lock: Option<File>,
}

impl Partial {
    /// Starts a folder that is to become `target`, and deletes those that killed runs left for it.
    pub(super) fn beside(target: &Path) -> Result<Self> {
        let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
        let (parent, name) = target.parent().zip(target.file_name()).context("it has no name")?;
        fs::create_dir_all(parent)?;
        let prefix = format!("{}.partial-celer-", name.display());
        for entry in parent.read_dir().into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_string_lossy().starts_with(&prefix)
                && entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_ours && lock(&entry.path()).is_some_and(|_held| fs::remove_dir_all(entry.path()).is_ok()) {
                tracing::info!("deleted {}, which an earlier run left unfinished", entry.path().display());
            }
        }
        let folder = tempfile::Builder::new().prefix(&prefix).tempdir_in(parent)?;
        Ok(Self { _lock: lock(folder.path()), folder, target })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Fails rather than replace a target that has gained a file meanwhile.
    pub(super) fn finish(self) -> Result<()> {
        fs::rename(self.folder.path(), &self.target)?;
        _ = self.folder.keep();
        Ok(())
    }
}

/// `None` if another holds it, or if this file system can't lock a folder.
fn lock(folder: &Path) -> Option<File> {
    File::open(folder).ok().filter(|file| file.try_lock().is_ok())
}
