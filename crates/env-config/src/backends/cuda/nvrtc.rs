//! The folders where toolkits, conda and pip put NVRTC.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::variables::{CELER_NVRTC_DIR, CONDA_PREFIX, CUDA_HOME, CUDA_PATH, PYTHONUSERBASE, VIRTUAL_ENV};
use crate::shared::HOME;
use crate::values::Values;

/// Where NVIDIA's wheels unpack the library, for CUDA 13 and for CUDA 12.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
/// Under the home folder. Installing there needs no Python environment, which a service would not have active.
const OWN_TARGET: &str = ".local/share/celer";
/// Where the system's pip installs, as it does in most containers.
const SYSTEM_PREFIXES: [&str; 2] = ["/usr/local", "/usr"];

static PYTHON_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Tells the search for NVRTC where the Python that celer runs in keeps its packages. No variable says that unless the
/// environment has been activated. Only the first call counts.
pub fn set_python_path(folders: Vec<PathBuf>) {
    _ = PYTHON_PATH.set(folders);
}

/// The folder that the user named, whether or not it exists, and then the usual ones that do exist.
pub(super) fn search_path(values: &Values) -> Vec<PathBuf> {
    let mut folders = Vec::from_iter(values.path(&CELER_NVRTC_DIR));
    for folder in usual_folders(values) {
        if folder.is_dir() && !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    folders
}

/// Where a toolkit, conda or pip would have put the library, best first.
fn usual_folders(values: &Values) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for variable in [&CUDA_HOME, &CUDA_PATH] {
        if let Some(toolkit) = values.path(variable) {
            folders.push(toolkit.join("lib64"));
            folders.push(toolkit.join("lib"));
        }
    }
    if let Some(conda) = values.path(&CONDA_PREFIX) {
        folders.push(conda.join("lib"));
    }
    for target in pip_targets(values) {
        for wheel in WHEEL_FOLDERS {
            folders.push(target.join(wheel));
        }
    }
    folders
}

/// The folders into which pip may have installed packages, best first.
fn pip_targets(values: &Values) -> Vec<PathBuf> {
    let home = values.path(&HOME);
    let default_user_base = home.as_ref().map(|home| home.join(".local"));
    let user_base = values.path(&PYTHONUSERBASE).or(default_user_base);

    let mut targets = PYTHON_PATH.get().cloned().unwrap_or_default();
    for prefix in [values.path(&CONDA_PREFIX), values.path(&VIRTUAL_ENV), user_base].iter().flatten() {
        targets.extend(package_folders(prefix));
    }
    // A process always has a home. An empty environment must give the same settings on every machine.
    if let Some(home) = home {
        targets.push(home.join(OWN_TARGET));
        for prefix in SYSTEM_PREFIXES {
            targets.extend(package_folders(Path::new(prefix)));
        }
    }
    targets
}

/// Where a prefix's Pythons may keep their packages, in a fixed order.
fn package_folders(prefix: &Path) -> Vec<PathBuf> {
    let Ok(entries) = prefix.join("lib").read_dir() else { return Vec::new() };
    let mut pythons = Vec::new();
    for entry in entries.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(b"python3") {
            pythons.push(entry.path());
        }
    }
    pythons.sort();

    let mut folders = Vec::new();
    for python in pythons {
        folders.push(python.join("site-packages"));
        folders.push(python.join("dist-packages"));
    }
    folders
}
