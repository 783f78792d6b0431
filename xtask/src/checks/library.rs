//! Finds a shared library that celer loads at run time.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process;
use crate::runner::Inputs;

/// Each installation of a library, in these folders or where the loader looks. `None` if there is none.
pub(super) fn find(library: &str, folders: impl IntoIterator<Item = PathBuf>) -> Option<Inputs> {
    let loader_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = folders.into_iter().chain(env::split_paths(&loader_path));
    let mut places: Vec<PathBuf> = folders.filter(|folder| holds(folder, library)).collect();

    // Its lines read `libname.so.1 (libc6,x86-64) => /folder/libname.so.1`.
    let cache = process::read(Command::new("/sbin/ldconfig").arg("-p")).unwrap_or_default();
    for (name, path) in cache.lines().filter_map(|line| line.split_once(" => ")) {
        if name.trim_start().starts_with(library) {
            places.extend(Path::new(path).parent().map(PathBuf::from));
        }
    }
    if places.is_empty() {
        return None;
    }
    let mut inputs = Inputs::default();
    for place in places {
        inputs.installation(&place);
    }
    Some(inputs)
}

fn holds(folder: &Path, library: &str) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(library))
}
