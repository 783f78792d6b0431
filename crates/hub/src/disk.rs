//! Small operations on files, which the cache and the saved tokens share.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Gives a file new content and these permissions in one step, so that no reader finds it half written.
pub(crate) fn replace(path: &Path, content: &str, mode: u32) -> io::Result<()> {
    let mut staged = NamedTempFile::new_in(path.parent().ok_or(ErrorKind::InvalidInput)?)?;
    staged.as_file().set_permissions(Permissions::from_mode(mode))?;
    staged.write_all(content.as_bytes())?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    Ok(())
}

/// Opens or creates a file that is only ever locked. It is not truncated, since it might be a link to another.
pub(crate) fn lock_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(path)
}

/// What a folder holds; nothing if there is no such folder.
pub(crate) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match folder.read_dir() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        listing => listing?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Every file and link below a folder. Links below it are not followed.
pub(crate) fn files_under(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in entries(folder)? {
        if is_real_folder(&path) { files.extend(files_under(&path)?) } else { files.push(path) }
    }
    Ok(files)
}

/// The same as paths within the folder.
pub(crate) fn names_under(folder: &Path) -> io::Result<BTreeSet<String>> {
    let name = |path: PathBuf| Some(path.strip_prefix(folder).ok()?.to_str()?.to_owned());
    Ok(files_under(folder)?.into_iter().filter_map(name).collect())
}

/// Whether it is a folder, and not a link to one.
pub(crate) fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// The size of a file, if it is one and not a link to one.
pub(crate) fn own_size(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().filter(fs::Metadata::is_file).map(|metadata| metadata.len())
}

/// Whether both paths lead to one place that exists.
pub(crate) fn is_same(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

/// Where a symbolic link points, which may be another link.
pub(crate) fn link_target(link: &Path) -> Option<PathBuf> {
    Some(link.parent()?.join(link.read_link().ok()?))
}

pub(crate) fn name_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub(crate) fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
