//! A model that is written in a folder of its own, and takes its place only when it is whole.
//!
//! A new folder is built beside its place and renamed. One that exists may be a mount point, someone's
//! working folder or in a parent that can't be written, so it is filled from a hidden folder inside it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::file_names::{CONFIG, is_in_subfolder, is_written_before_config};

/// This is in the name of every unfinished folder.
const TAG: &str = ".partial-celer-";
/// The file that proves a folder to be an unfinished one. Its writer holds a lock on it, which the system
/// lets go of however the process ends.
const MARKER: &str = ".celer-unfinished";
/// Every ext4 file system has it, however empty.
const LOST_AND_FOUND: &str = "lost+found";

/// An unfinished model. Dropping it deletes all that it made, and its fields are dropped in the order that
/// this needs.
pub(super) struct Partial {
    marker: File,
    folder: TempDir,
    new_parents: NewFolders,
    target: PathBuf,
    /// Whether the target is an existing folder, which is filled rather than replaced.
    in_place: bool,
}

impl Partial {
    /// Starts a model that is to be `target`, and deletes those that killed runs left for it.
    pub(super) fn start(target: &Path) -> Result<Self> {
        let target = std::path::absolute(target)?;
        let new_parents = NewFolders::create(target.parent().unwrap_or(&target))?;
        check_output_folder(&target)?;
        let in_place = target.is_dir();
        let folder = if in_place {
            new_unfinished_folder(&target, TAG)?
        } else {
            let (parent, name) = target.parent().zip(target.file_name()).context("it has no name")?;
            new_unfinished_folder(parent, &format!("{}{TAG}", name.display()))?
        };
        let mut marker = File::create_new(folder.path().join(MARKER))?;
        // Where files can't be locked, no other run takes a folder for abandoned either.
        _ = marker.lock();
        marker.write_all(
            b"`celer quantize` is writing here. If it is not running, this folder can be deleted.\n",
        )?;
        Ok(Self { marker, folder, new_parents, target, in_place })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Fails rather than add to a target that has gained a file meanwhile.
    pub(super) fn finish(mut self) -> Result<()> {
        drop(self.marker);
        let folder = self.folder.path();
        fs::remove_file(folder.join(MARKER))?;
        if self.in_place {
            refuse_contents(&self.target, |path| path == folder)?;
            move_files(folder, &self.target)?;
        } else {
            fs::rename(folder, &self.target)?;
            _ = self.folder.keep();
        }
        self.new_parents.keep();
        Ok(())
    }
}

/// Makes a folder in `parent` whose name starts with `prefix`, after deleting the abandoned ones of that
/// kind.
fn new_unfinished_folder(parent: &Path, prefix: &str) -> Result<TempDir> {
    if let Ok(entries) = parent.read_dir() {
        for path in entries.flatten().map(|entry| entry.path()) {
            if is_abandoned(&path, prefix) && fs::remove_dir_all(&path).is_ok() {
                tracing::info!("deleted {}, which an earlier run left unfinished", path.display());
            }
        }
    }
    Ok(tempfile::Builder::new().prefix(prefix).tempdir_in(parent)?)
}

/// Refuses a place for a quantized copy unless it is new or an empty folder.
pub fn check_output_folder(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return refuse_contents(folder, |path| is_abandoned(path, TAG));
    }
    if folder.symlink_metadata().is_ok() {
        bail!("{} already exists, and is not a folder; choose a new or empty one", folder.display());
    }
    Ok(())
}

fn refuse_contents(folder: &Path, is_allowed: impl Fn(&Path) -> bool) -> Result<()> {
    for entry in folder.read_dir().with_context(|| format!("can't list {}", folder.display()))? {
        let entry = entry?;
        if entry.file_name() != LOST_AND_FOUND && !is_allowed(&entry.path()) {
            let folder = folder.display();
            let name = entry.file_name();
            bail!("{folder} already exists, and holds {}; choose a new or empty folder", name.display());
        }
    }
    Ok(())
}

/// Whether a run that has ended left this folder, and nobody has put anything in it since.
fn is_abandoned(folder: &Path, prefix: &str) -> bool {
    let is_named = folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix));
    // The writer fills the marker only once it holds the lock.
    let has_no_writer = |marker: File| {
        marker.metadata().is_ok_and(|metadata| metadata.len() > 0) && marker.try_lock().is_ok()
    };
    let is_ours = |entry: &fs::DirEntry| {
        // A pipeline's steps have folders such as `1_Pooling`.
        let is_step = entry.file_name().to_string_lossy().starts_with(|first: char| first.is_ascii_digit())
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && holds_only(&entry.path(), |inner| is_file_named(inner, is_in_subfolder));
        is_step || is_file_named(entry, |name| name == MARKER || is_written_before_config(name))
    };
    is_named
        && !folder.is_symlink()
        && File::options().write(true).open(folder.join(MARKER)).is_ok_and(has_no_writer)
        && holds_only(folder, is_ours)
}

fn holds_only(folder: &Path, is_allowed: impl Fn(&fs::DirEntry) -> bool) -> bool {
    folder
        .read_dir()
        .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(|entry| is_allowed(&entry))))
}

fn is_file_named(entry: &fs::DirEntry, is_allowed: fn(&str) -> bool) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_file()) && entry.file_name().to_str().is_some_and(is_allowed)
}

/// Moves all the files or none. The config goes last, so that the model does not load before it is whole.
fn move_files(from: &Path, to: &Path) -> Result<()> {
    let mut names = from.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == CONFIG);
    for (index, name) in names.iter().enumerate() {
        if let Err(error) = fs::rename(from.join(name), to.join(name)) {
            for moved in &names[..index] {
                _ = fs::rename(to.join(moved), from.join(moved));
            }
            return Err(error.into());
        }
    }
    Ok(())
}

/// Folders that had to be made, outermost first. Dropping it deletes those that are still empty.
struct NewFolders(Vec<PathBuf>);

impl NewFolders {
    fn create(innermost: &Path) -> Result<Self> {
        let mut made = Self(Vec::new());
        let missing: Vec<_> = innermost.ancestors().take_while(|folder| !folder.exists()).collect();
        for folder in missing.into_iter().rev() {
            match fs::create_dir(folder) {
                Ok(()) => made.0.push(folder.to_owned()),
                // Another run has made it, or its name ends in `..`.
                Err(_) if folder.is_dir() => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(made)
    }

    fn keep(&mut self) {
        self.0.clear();
    }
}

impl Drop for NewFolders {
    fn drop(&mut self) {
        for folder in self.0.iter().rev() {
            _ = fs::remove_dir(folder);
        }
    }
}
