//! The standard cache: `models--owner--name/{blobs/ETAG, snapshots/COMMIT/FILE, refs/BRANCH}`.

mod list;
mod remove;
mod shared;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Error, anyhow};

pub use self::list::CachedModel;
pub(crate) use self::list::{has_gguf, ids, list};
use self::shared::{SharedBlob, SharedStore};
use crate::checksum::is_intact;
use crate::client::RemoteFile;
use crate::disk::{self, create_parent, ignore_missing};
use crate::files::{self, Files};
use crate::pipeline;
use crate::repo::{Repo, is_commit};

/// One repository's part of the cache.
pub(crate) struct RepoCache {
    pub(crate) folder: PathBuf,
    locks: PathBuf,
    shared: Option<SharedStore>,
}

/// A branch or a tag.
struct Ref {
    name: String,
    commit: String,
}

impl RepoCache {
    pub(crate) fn new(root: &Path, repo: &Repo) -> Self {
        Self::of_id(root, &repo.id)
    }

    fn of_id(root: &Path, id: &str) -> Self {
        let name = &format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(name), locks: root.join(".locks").join(name), shared: SharedStore::of(root) }
    }

    fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.blobs().join(etag)
    }

    pub(crate) fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    fn snapshots(&self) -> PathBuf {
        self.folder.join("snapshots")
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.snapshots().join(commit)
    }

    /// The empty file by which the Python tools remember that a commit has no file of this name.
    pub(crate) fn absence_mark(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub(crate) fn note_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        let mark = self.absence_mark(commit, name);
        if mark.exists() { Ok(()) } else { create_parent(&mark).and_then(|()| fs::write(mark, "")) }
    }

    fn ref_file(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// The commit that a revision stood for when it was last downloaded.
    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        let recorded = fs::read_to_string(self.ref_file(revision)).ok();
        let commit = recorded.as_deref().map_or(revision, str::trim);
        is_commit(commit).then(|| commit.to_owned())
    }

    pub(crate) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.ref_file(revision);
        let staged = self.partial_blob("ref");
        let _lock = self.lock("ref")?;
        create_parent(&path)?;
        fs::write(&staged, commit)?;
        fs::rename(staged, path)
    }

    fn refs(&self) -> io::Result<Vec<Ref>> {
        let root = self.folder.join("refs");
        let entry = |path: PathBuf| {
            let name = path.strip_prefix(&root).ok()?.to_str()?.to_owned();
            self.commit(&name).map(|commit| Ref { name, commit })
        };
        Ok(disk::files_under(&root)?.into_iter().filter_map(entry).collect())
    }

    /// Waits until no other program, Python's included, is writing this blob.
    pub(crate) fn lock(&self, etag: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        fs::create_dir_all(self.blobs())?;
        let file = disk::lock_file(&self.locks.join(format!("{etag}.lock")))?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another download into {}", self.folder.display());
            file.lock()?;
        }
        Ok(file)
    }

    /// Makes a finished download the blob. A link that was there is replaced, and never written through.
    pub(crate) fn install_blob(&self, finished: &Path, etag: &str) -> io::Result<()> {
        let blob = self.blob(etag);
        let replaced = self.shared_blob(&blob);
        fs::rename(finished, blob)?;
        self.release_shared(replaced);
        Ok(())
    }

    /// Makes the blob a link into the shared store, if that holds the file intact. Returns whether it did.
    pub(crate) fn link_shared_blob(&self, file: &RemoteFile) -> bool {
        let shared =
            self.shared.as_ref().zip(file.xet_hash.as_ref()).and_then(|(store, hash)| store.get(hash));
        let Some(shared) = shared.filter(|shared| is_intact(shared.path(), &file.etag, file.size)) else {
            return false;
        };
        let linked = self.lock(&file.etag).and_then(|_lock| shared.link_from(&self.blob(&file.etag)));
        linked
            .inspect_err(|error| tracing::debug!("cannot share the cache's copy of {}: {error}", file.name))
            .is_ok()
    }

    /// The file in the shared store that a blob links to.
    fn shared_blob(&self, blob: &Path) -> Option<SharedBlob> {
        self.shared.as_ref()?.behind(blob)
    }

    /// Deletes those of these shared files that no repository links to any more, and returns their size.
    fn release_shared(&self, blobs: impl IntoIterator<Item = SharedBlob>) -> u64 {
        let release = |blob: SharedBlob| {
            blob.release().unwrap_or_else(|error| {
                tracing::warn!("{} is kept, as it may still be in use ({error})", blob.path().display());
                0
            })
        };
        blobs.into_iter().map(release).sum()
    }

    /// Makes a finished blob appear in a snapshot, in place of whatever has its name.
    pub(crate) fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        let blob = self.blob(etag);
        let _lock = self.lock(etag)?;
        if disk::is_same(&path, &blob) || path.exists() && !blob.exists() {
            // The link was right all along, or another program has just moved the blob there.
            return Ok(());
        }
        create_parent(&path)?;
        ignore_missing(fs::remove_file(&path))?;
        let target = format!("{}blobs/{etag}", "../".repeat(1 + name.split('/').count()));
        // Where there are no symbolic links, the Python tools keep the file in the snapshot too.
        symlink(target, &path).or_else(|_| fs::hard_link(&blob, &path)).or_else(|_| fs::rename(&blob, &path))
    }

    /// One of the model's files in a snapshot that does not match the checksum in its blob's name.
    pub(crate) fn damaged_file(snapshot: &Path) -> io::Result<Option<String>> {
        let present = disk::names_under(snapshot)?;
        let weights = files::weights(&present, Some(&snapshot.join(files::INDEX)));
        let steps = &pipeline::step_files(&snapshot.join(pipeline::MODULES), true) & &present;
        let mut names = Files::Model.small(&present).into_iter().chain(weights).chain(steps);
        Ok(names.find(|name| !Self::matches_its_blob(&snapshot.join(name))))
    }

    /// Whether a snapshot's file has the checksum in its blob's name. One that is no link has none to go by.
    pub(crate) fn matches_its_blob(path: &Path) -> bool {
        let Some(blob) = disk::link_target(path) else { return true };
        let etag = disk::name_of(&blob).unwrap_or_default();
        path.metadata().is_ok_and(|metadata| is_intact(path, etag, metadata.len()))
    }

    pub(crate) fn write_error(&self, error: &io::Error) -> Error {
        let folder = self.folder.display();
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => anyhow!(
                "the disk of {folder} is full; free some space and run the command again, or set HF_HOME to another disk"
            ),
            _ => anyhow!("cannot write to {folder} ({error}); set HF_HOME to a folder that you can write to"),
        }
    }
}
