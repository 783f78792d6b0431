//! The standard cache: `models--owner--name/{blobs/ETAG, snapshots/COMMIT/FILE, refs/BRANCH}`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::Files;
use crate::repo::Repo;

/// One model in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CachedModel {
    /// `owner/name`.
    pub name: String,
    /// Its size on disk, over all revisions and unfinished downloads.
    pub bytes: u64,
    /// Its branches and tags, and the commits that have neither.
    pub revisions: Vec<String>,
    /// Whether some revision has a config, a tokenizer and all its weights.
    pub complete: bool,
}

pub(crate) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One repository's part of the cache.
pub(crate) struct RepoCache {
    pub(crate) folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub(crate) fn new(root: &Path, repo: &Repo) -> Self {
        Self::named(root, &format!("models--{}", repo.id.replace('/', "--")))
    }

    fn named(root: &Path, name: &str) -> Self {
        Self { folder: root.join(name), locks: root.join(".locks").join(name) }
    }

    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that a revision stood for when it was last downloaded.
    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision)).ok();
        let commit = recorded.as_deref().map_or(revision, str::trim);
        is_commit(commit).then(|| commit.to_owned())
    }

    pub(crate) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let (path, staged) = (self.folder.join("refs").join(revision), self.blob("ref.incomplete"));
        let _lock = self.lock("ref")?;
        create_parent(&path)?;
        fs::write(&staged, commit)?;
        fs::rename(staged, path)
    }

    /// Waits until no other program, Python's included, is writing this blob.
    pub(crate) fn lock(&self, etag: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        fs::create_dir_all(self.folder.join("blobs"))?;
        let file = File::create(self.locks.join(format!("{etag}.lock")))?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another download into {}", self.folder.display());
            file.lock()?;
        }
        Ok(file)
    }

    /// Makes a finished blob appear in a snapshot.
    pub(crate) fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let (path, _lock) = (self.snapshot(commit).join(name), self.lock(etag)?);
        if path.is_file() && fs::metadata(&path)?.len() == fs::metadata(self.blob(etag))?.len() {
            return Ok(());
        }
        create_parent(&path)?;
        ignore_missing(fs::remove_file(&path))?;
        #[cfg(unix)]
        {
            let target = format!("{}blobs/{etag}", "../".repeat(1 + name.split('/').count()));
            if std::os::unix::fs::symlink(target, &path).is_ok() {
                return Ok(());
            }
        }
        // Where there are no symbolic links, the Python tools keep the file in the snapshot too.
        fs::hard_link(self.blob(etag), &path).or_else(|_| fs::rename(self.blob(etag), &path))
    }

    /// Each branch or tag, with its commit.
    fn refs(&self) -> Vec<(String, String)> {
        let root = self.folder.join("refs");
        let entry = |path: PathBuf| {
            let name = path.strip_prefix(&root).ok()?.to_str()?.to_owned();
            self.commit(&name).map(|commit| (name, commit))
        };
        files_under(&root).into_iter().filter_map(entry).collect()
    }

    fn commits(&self) -> Vec<String> {
        let entries = self.folder.join("snapshots").read_dir().into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| is_commit(name))
            .collect()
    }

    fn bytes(&self) -> u64 {
        let sizes = files_under(&self.folder).into_iter().filter_map(|path| path.symlink_metadata().ok());
        sizes.filter(fs::Metadata::is_file).map(|metadata| metadata.len()).sum()
    }

    /// Deletes one revision or all, and returns the bytes freed; `None` if there was no such thing.
    pub(crate) fn remove(&self, revision: Option<&str>) -> io::Result<Option<u64>> {
        let (before, commits) = (self.bytes(), self.commits());
        match revision.map(|revision| self.commit(revision).filter(|commit| commits.contains(commit))) {
            Some(None) => return Ok(None),
            None if !self.folder.is_dir() => return Ok(None),
            Some(Some(commit)) if commits.len() > 1 => self.remove_snapshot(&commit)?,
            _ => {
                fs::remove_dir_all(&self.folder)?;
                ignore_missing(fs::remove_dir_all(&self.locks))?;
            }
        }
        Ok(Some(before.saturating_sub(self.bytes())))
    }

    /// Keeps the blobs that other snapshots share.
    fn remove_snapshot(&self, commit: &str) -> io::Result<()> {
        let blobs_of = |folder: &Path| -> BTreeSet<PathBuf> {
            let blob = |link: PathBuf| Some(self.blob(link.read_link().ok()?.file_name()?.to_str()?));
            files_under(folder).into_iter().filter_map(blob).collect()
        };
        let own = blobs_of(&self.snapshot(commit));
        for (name, _) in self.refs().iter().filter(|(_, target)| target == commit) {
            fs::remove_file(self.folder.join("refs").join(name))?;
        }
        fs::remove_dir_all(self.snapshot(commit))?;
        let shared = blobs_of(&self.folder.join("snapshots"));
        own.difference(&shared).try_for_each(|blob| ignore_missing(fs::remove_file(blob)))
    }

    fn describe(&self, name: String) -> CachedModel {
        let (refs, commits) = (self.refs(), self.commits());
        let unnamed = commits.iter().filter(|&commit| refs.iter().all(|(_, target)| target != commit));
        let mut revisions: Vec<_> = refs.iter().map(|(name, _)| name).chain(unnamed).cloned().collect();
        revisions.sort();
        let complete = commits.iter().any(|commit| Files::Model.lacking(&self.snapshot(commit)).is_none());
        CachedModel { name, bytes: self.bytes(), revisions, complete }
    }
}

pub(crate) fn list(root: &Path) -> Result<Vec<CachedModel>> {
    let entries = match root.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.with_context(|| format!("cannot read the cache at {}", root.display()))?,
    };
    let describe = |entry: fs::DirEntry| {
        let folder = entry.file_name().into_string().ok().filter(|_| entry.path().is_dir())?;
        Some(RepoCache::named(root, &folder).describe(folder.strip_prefix("models--")?.replace("--", "/")))
    };
    let mut models: Vec<_> = entries.flatten().filter_map(describe).collect();
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(models)
}

/// Every file and link below a folder. Links are not followed.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let expand = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_under(&entry.path()),
        _ => vec![entry.path()],
    };
    folder.read_dir().into_iter().flatten().flatten().flat_map(expand).collect()
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
