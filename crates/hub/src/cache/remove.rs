//! Deletes a model, or one revision or one GGUF file of it, and nothing that anything else uses. What a link leads to is left alone.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::RepoCache;
use crate::disk::{self, ignore_missing};
use crate::gguf::names;

/// Each method returns the bytes freed, or `None` if there was no such thing.
impl RepoCache {
    pub(crate) fn remove_all(&self) -> io::Result<Option<u64>> {
        if !self.folder.is_dir() && !self.folder.is_symlink() {
            return Ok(None);
        }
        if let Some(target) = disk::link_target(&self.folder) {
            tracing::info!("the cache had only a link; the files in {} are kept", target.display());
        }
        let freed = self.delete(&self.folder)?;
        ignore_missing(fs::remove_dir_all(&self.locks))?;
        Ok(Some(freed))
    }

    /// A commit goes with all its names. A branch or a tag takes its commit along only if it was the last name.
    pub(crate) fn remove_revision(&self, revision: &str) -> io::Result<Option<u64>> {
        let Some(commit) = self.commit(revision) else { return Ok(None) };
        let names = self.refs()?.into_iter().filter(|named| named.commit == commit).map(|named| named.name);
        let (doomed, kept): (Vec<_>, Vec<_>) = names.partition(|name| name == revision || revision == commit);
        if doomed.is_empty() && (revision != commit || self.snapshot(&commit).symlink_metadata().is_err()) {
            return Ok(None);
        }
        // In this order, nothing is ever left naming what has gone.
        let mut paths: Vec<_> = doomed.iter().map(|name| self.ref_file(name)).collect();
        if kept.is_empty() {
            paths.push(self.snapshot(&commit));
            paths.extend(self.blobs_only_of(&commit)?);
            // What the Python tools remember of the commit's files.
            paths.push(self.folder.join(".no_exist").join(&commit));
            paths.push(self.folder.join("trees").join(format!("{commit}.json")));
        } else {
            tracing::info!("its files are kept, because they are also those of {}", kept.join(", "));
        }
        let freed = paths.iter().map(|path| self.delete(path)).sum::<io::Result<u64>>()?;
        if disk::is_real_folder(&self.folder) && disk::files_under(&self.folder)?.is_empty() {
            self.remove_all()?;
        }
        Ok(Some(freed))
    }

    /// The GGUF file with this tag goes from one revision, or from all. The last such file takes the rest along, unless
    /// the model is there in another format too.
    pub(crate) fn remove_gguf(&self, tag: &str, revision: Option<&str>) -> io::Result<Option<u64>> {
        let snapshots = disk::entries(&self.snapshots())?;
        let only = revision.map(|revision| self.commit(revision).map(|commit| self.snapshot(&commit)));
        let mut links = Vec::new();
        for snapshot in
            snapshots.iter().filter(|&snapshot| only.iter().all(|only| only.as_ref() == Some(snapshot)))
        {
            let present = disk::names_under(snapshot)?;
            let parts = names::choose(&present, Some(tag)).map(names::parts).unwrap_or_default();
            links.extend(parts.iter().map(|part| snapshot.join(part)));
        }
        if links.is_empty() {
            return Ok(None);
        }
        let mut blobs = BTreeSet::from_iter(links.iter().filter_map(|link| self.blob_behind(link)));
        let mut freed = links.iter().map(|link| self.delete(link)).sum::<io::Result<u64>>()?;
        let mut is_spent = true;
        for snapshot in &snapshots {
            blobs = &blobs - &self.blobs_of(snapshot)?;
            let left = disk::names_under(snapshot)?;
            is_spent &=
                left.iter().all(|name| name.ends_with(".gguf")) && names::models(&left).next().is_none();
        }
        // A folder of blobs that lies elsewhere may serve other models too.
        if disk::is_real_folder(&self.blobs()) {
            freed += blobs.iter().map(|blob| self.delete(blob)).sum::<io::Result<u64>>()?;
        }
        let is_downloading =
            disk::names_under(&self.blobs())?.iter().any(|name| name.ends_with(".incomplete"));
        if is_spent && !is_downloading && disk::is_real_folder(&self.folder) {
            freed += self.remove_all()?.unwrap_or(0);
        }
        Ok(Some(freed))
    }

    /// The blobs that this snapshot links to and no other does.
    fn blobs_only_of(&self, commit: &str) -> io::Result<Vec<PathBuf>> {
        // A folder of blobs that lies elsewhere may serve other models too.
        if !disk::is_real_folder(&self.blobs()) {
            return Ok(Vec::new());
        }
        let own = self.snapshot(commit);
        let mut blobs = self.blobs_of(&own)?;
        for other in disk::entries(&self.snapshots())?.iter().filter(|&other| *other != own) {
            blobs = &blobs - &self.blobs_of(other)?;
        }
        Ok(blobs.into_iter().collect())
    }

    fn blobs_of(&self, snapshot: &Path) -> io::Result<BTreeSet<PathBuf>> {
        Ok(disk::files_under(snapshot)?.iter().filter_map(|link| self.blob_behind(link)).collect())
    }

    fn blob_behind(&self, link: &Path) -> Option<PathBuf> {
        let target = disk::link_target(link)?;
        disk::is_same(target.parent()?, &self.blobs()).then_some(self.blob(disk::name_of(&target)?))
    }

    /// Deletes a file, a link or a folder, and then the shared files that only it linked to.
    fn delete(&self, path: &Path) -> io::Result<u64> {
        let is_folder = disk::is_real_folder(path);
        let files = if is_folder { disk::files_under(path)? } else { vec![path.to_owned()] };
        let bytes: u64 = files.iter().filter_map(|file| disk::own_size(file)).sum();
        let shared: Vec<_> = files.iter().filter_map(|file| self.shared_blob(file)).collect();
        ignore_missing(if is_folder { fs::remove_dir_all(path) } else { fs::remove_file(path) })?;
        Ok(bytes + self.release_shared(shared))
    }
}
