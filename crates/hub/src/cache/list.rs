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

/// The `owner/name` of each repository, in order.
pub(crate) fn ids(root: &Path) -> Result<Vec<String>> {
    let entries =
        disk::entries(root).with_context(|| format!("cannot read the cache at {}", root.display()))?;
    let id = |path: &PathBuf| Some(disk::name_of(path)?.strip_prefix("models--")?.replace("--", "/"));
    let mut ids = Vec::from_iter(entries.iter().filter(|path| path.is_dir()).filter_map(id));
    ids.sort();
    Ok(ids)
}

pub(crate) fn list(root: &Path) -> Result<Vec<CachedModel>> {
    let describe = |id: String| {
        let cache = RepoCache::of_id(root, &id);
        let warn = |error: &io::Error| tracing::warn!("cannot read {} ({error})", cache.folder.display());
        cache.describe(id).inspect_err(warn).ok()
    };
    Ok(ids(root)?.into_iter().filter_map(describe).collect())
}

pub(crate) fn has_gguf(root: &Path, id: &str) -> bool {
    let names = disk::names_under(&RepoCache::of_id(root, id).snapshots());
    names.is_ok_and(|names| names.iter().any(|name| name.ends_with(".gguf")))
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
