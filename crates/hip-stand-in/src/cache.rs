//! Folders that are filled once, and then shared by every test.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anyhow::{Context, Result};

/// Fills a folder unless it exists. Other threads and processes never see it half made.
pub(crate) fn create_once(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let parent = folder.parent().context("the folder has no parent")?;
    fs::create_dir_all(parent)?;
    let lock = fs::File::create(parent.join("lock"))?;
    lock.lock()?;
    if !folder.exists() {
        let draft = tempfile::tempdir_in(parent)?;
        fill(draft.path())?;
        fs::rename(draft.path(), folder)?;
    }
    Ok(())
}

/// A folder's name for what it is made from.
pub(crate) fn digest(value: &impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
