//! What earlier checks of a backend found, kept beside its compiled kernels.
//!
//! A record only saves time. One that is missing, damaged or can't be written means that the check runs again.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

/// In the kernel cache. It has a folder for each backend, with a file for each check.
const FOLDER: &str = "gpu-checks";
/// A file with this name in [`FOLDER`] turns the checks off.
const OPT_OUT: &str = "off";
const EXTENSION: &str = "check";

const RIGHT: &str = "right";
const WRONG: &str = "wrong: ";

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Finding {
    Right,
    /// With the case, and how far off it was.
    Wrong(String),
}

pub(super) struct Records {
    /// The backend's own. With none, nothing is remembered.
    folder: Option<PathBuf>,
}

impl Records {
    pub(super) fn new(kernel_cache: Option<&Path>, backend: &str) -> Self {
        Self { folder: kernel_cache.map(|cache| cache.join(FOLDER).join(backend)) }
    }

    /// The file by which the user has turned the checks off, if there is one.
    pub(super) fn opt_out(&self) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.with_file_name(OPT_OUT)).filter(|file| file.is_file())
    }

    pub(super) fn read(&self, key: &str) -> Option<Finding> {
        let text = fs::read_to_string(self.path(key)?).ok()?;
        let (_, finding) = text.split_once('\n').filter(|&(found, finding)| found == seal(key, finding))?;
        match finding.strip_prefix(WRONG) {
            Some(details) => Some(Finding::Wrong(details.into())),
            None if finding == RIGHT => Some(Finding::Right),
            None => None,
        }
    }

    pub(super) fn write(&self, key: &str, finding: &Finding) {
        let finding = match finding {
            Finding::Right => RIGHT.into(),
            Finding::Wrong(details) => format!("{WRONG}{details}"),
        };
        let Some(path) = self.path(key) else { return };
        if let Err(error) = replace(&path, &format!("{}\n{finding}", seal(key, &finding))) {
            tracing::info!(
                "{} can't be written, so the next start will check again: {error}",
                path.display()
            );
        }
    }

    pub(super) fn clear(&self) {
        let entries = self.folder.iter().flat_map(fs::read_dir).flatten().flatten();
        for path in
            entries.map(|entry| entry.path()).filter(|path| path.extension() == Some(EXTENSION.as_ref()))
        {
            match fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    tracing::warn!(
                        "{} can't be removed, so that check's result stands: {error}",
                        path.display()
                    );
                }
                _ => {}
            }
        }
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(hash(key)).with_extension(EXTENSION))
    }
}

/// A record's first line, which ties the rest to its key.
fn seal(key: &str, finding: &str) -> String {
    hash(&format!("{key}\n{finding}"))
}

fn hash(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

/// Another process sees the old file or the new one, and never a part.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
