//! What the cache holds.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::RepoCache;
use crate::repo::is_commit;
use crate::{Files, disk, gguf};

/// One model in the cache, or in Ollama's store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CachedModel {
    /// `owner/name`, or `ollama:NAME:TAG`.
    pub name: String,
    /// Its size on disk, over all revisions and unfinished downloads. A file that models share counts for each.
    pub bytes: u64,
    /// Its branches and tags, and the commits that have neither.
    pub revisions: Vec<String>,
    /// The types of its GGUF files.
    pub types: Vec<String>,
    /// Whether some revision has a whole GGUF file, or a config, a tokenizer and all its weights.
    pub complete: bool,
}

pub(crate) fn list(root: &Path) -> Result<Vec<CachedModel>> {
    let entries =
        disk::entries(root).with_context(|| format!("cannot read the cache at {}", root.display()))?;
    let describe = |path: &PathBuf| {
        let folder = disk::name_of(path).filter(|_| path.is_dir())?;
        let described =
            RepoCache::named(root, folder).describe(folder.strip_prefix("models--")?.replace("--", "/"));
        described.inspect_err(|error| tracing::warn!("cannot read {} ({error})", path.display())).ok()
    };
    let mut models: Vec<_> = entries.iter().filter_map(describe).collect();
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(models)
}

impl RepoCache {
    fn describe(&self, name: String) -> io::Result<CachedModel> {
        let refs = self.refs()?;
        let snapshots = disk::entries(&self.snapshots())?;
        let commits = Vec::from_iter(
            snapshots.iter().filter_map(|path| disk::name_of(path)).filter(|name| is_commit(name)),
        );
        let unnamed =
            commits.iter().copied().filter(|&commit| refs.iter().all(|named| named.commit != commit));
        let mut revisions: Vec<_> =
            refs.iter().map(|named| named.name.as_str()).chain(unnamed).map(str::to_owned).collect();
        revisions.sort();
        let gguf_files = snapshots.iter().flat_map(|snapshot| gguf::whole_files(snapshot)).collect();
        let types = gguf::names::labels(&gguf_files);
        let is_complete = |commit: &&str| Files::Model.lacking(&self.snapshot(commit)).is_none();
        let complete = !types.is_empty() || commits.iter().any(is_complete);
        Ok(CachedModel { name, bytes: self.bytes()?, revisions, types, complete })
    }

    fn bytes(&self) -> io::Result<u64> {
        let size = |path: PathBuf| {
            let stored = self.shared_blob(&path).map_or(path, |shared| shared.path().to_owned());
            disk::own_size(&stored).map(|size| (stored, size))
        };
        let sizes: BTreeMap<_, _> = disk::files_under(&self.folder)?.into_iter().filter_map(size).collect();
        Ok(sizes.values().sum())
    }
}
