//! The store in which `huggingface_hub` keeps one copy of a large file for all the repositories that have it.
//!
//! ```text
//! blobs/.huggingface-shared-blobs    the layout's version
//! blobs/ab/abcd…                     the file, named by its Xet hash
//! blobs/ab/abcd….refs                the manifest: a line for each blob that links to the file
//! blobs/ab/abcd….lock                held while a link is made or the file is deleted
//! models--owner--name/blobs/ETAG  -> ../../blobs/ab/abcd…
//! ```
//!
//! celer links to these files and releases them. It adds none, since only a Xet download proves a Xet hash.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::disk;
use crate::repo::is_hex;

const FOLDER: &str = "blobs";
const MARKER: &str = ".huggingface-shared-blobs";
const LAYOUT_VERSION: &str = "1\n";

pub(super) struct SharedStore {
    cache_root: PathBuf,
}

impl SharedStore {
    /// The cache's store, if it has one in the layout above.
    pub(super) fn of(cache_root: &Path) -> Option<Self> {
        let folder = cache_root.join(FOLDER);
        let is_marked =
            fs::read_to_string(folder.join(MARKER)).is_ok_and(|version| version == LAYOUT_VERSION);
        (is_marked && disk::is_real_folder(&folder)).then(|| Self { cache_root: cache_root.to_owned() })
    }

    pub(super) fn get(&self, xet_hash: &str) -> Option<SharedBlob> {
        let prefix = xet_hash.get(..2).filter(|_| is_hex(xet_hash, 64))?;
        let relative = Path::new(FOLDER).join(prefix).join(xet_hash);
        let path = self.cache_root.join(&relative);
        disk::own_size(&path).map(|_| SharedBlob { cache_root: self.cache_root.clone(), relative, path })
    }

    /// The file that `link` points straight at.
    pub(super) fn behind(&self, link: &Path) -> Option<SharedBlob> {
        let target = disk::link_target(link)?;
        self.get(disk::name_of(&target)?).filter(|blob| disk::is_same(&target, &blob.path))
    }
}

/// One file in the store.
pub(super) struct SharedBlob {
    cache_root: PathBuf,
    relative: PathBuf,
    path: PathBuf,
}

impl SharedBlob {
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Makes a repository's blob a link to this file.
    pub(super) fn link_from(&self, blob: &Path) -> io::Result<()> {
        let _lock = self.lock()?;
        // It may have been released before the lock was had.
        disk::own_size(&self.path).ok_or(ErrorKind::NotFound)?;
        // The manifest comes first: Python deletes a file when no link in its manifest is left.
        let mut links = self.links()?;
        links.push(blob.to_owned());
        self.write_manifest(&links)?;
        disk::ignore_missing(fs::remove_file(blob))?;
        symlink(Path::new("../..").join(&self.relative), blob)?;
        // In a repository's folder that is itself a link, `..` leads elsewhere.
        if disk::is_same(blob, &self.path) { Ok(()) } else { Err(ErrorKind::NotFound.into()) }
    }

    /// Deletes the file if nothing links to it any more, and returns the bytes freed.
    pub(super) fn release(&self) -> io::Result<u64> {
        let _lock = self.lock()?;
        let Some(size) = disk::own_size(&self.path) else { return Ok(0) };
        // Python's rule is that a file whose manifest can't be read is never deleted.
        fs::read_to_string(self.manifest())?;
        let links = self.links()?;
        if !links.is_empty() {
            return self.write_manifest(&links).map(|()| 0);
        }
        fs::remove_file(&self.path)?;
        fs::remove_file(self.manifest())?;
        Ok(size)
    }

    /// The blobs that link here. They are looked for, since a manifest misses a repository that was copied.
    fn links(&self) -> io::Result<Vec<PathBuf>> {
        let mut links = Vec::new();
        let is_repository = |path: &&PathBuf| disk::name_of(path).is_some_and(|name| name.contains("--"));
        for repository in disk::entries(&self.cache_root)?.iter().filter(is_repository) {
            let blobs = disk::entries(&repository.join("blobs"))?.into_iter();
            links.extend(blobs.filter(|blob| blob.is_symlink() && disk::is_same(blob, &self.path)));
        }
        Ok(links)
    }

    fn manifest(&self) -> PathBuf {
        self.path.with_added_extension("refs")
    }

    fn write_manifest(&self, links: &[PathBuf]) -> io::Result<()> {
        let relative = links.iter().filter_map(|link| link.strip_prefix(&self.cache_root).ok());
        let lines: String = relative.map(|link| format!("{}\n", link.display())).collect();
        // Every user of the cache adds to it.
        disk::replace(&self.manifest(), &lines, 0o666)
    }

    fn lock(&self) -> io::Result<File> {
        let path = self.path.with_added_extension("lock");
        if let Ok(new) = File::create_new(&path) {
            // Every user of the cache takes the same lock.
            new.set_permissions(Permissions::from_mode(0o666))?;
        }
        let file = File::options().write(true).open(path)?;
        file.lock()?;
        Ok(file)
    }
}
