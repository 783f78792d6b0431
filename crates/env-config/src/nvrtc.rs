//! The folders where toolkits, conda and pip put NVRTC.

use std::path::{Path, PathBuf};

use crate::declarations as var;
use crate::environment::Environment;

/// Where NVIDIA's wheels unpack the library, for CUDA 13 and for CUDA 12.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
/// Under the home folder. Installing there needs no Python environment, which a service would not have active.
const OWN_TARGET: &str = ".local/share/celer";
/// Where the system's pip installs, as it does in most containers.
const SYSTEM_PREFIXES: [&str; 2] = ["/usr/local", "/usr"];

/// The folder that the user named, whether or not it exists, and then the usual ones that do exist.
pub(crate) fn search_path(env: &Environment) -> Vec<PathBuf> {
    let mut usual = Vec::new();
    for toolkit in [&var::CUDA_HOME, &var::CUDA_PATH].into_iter().filter_map(|variable| env.path(variable)) {
        usual.extend([toolkit.join("lib64"), toolkit.join("lib")]);
    }
    let conda = env.path(&var::CONDA_PREFIX);
    usual.extend(conda.iter().map(|prefix| prefix.join("lib")));
    let home = env.path(&var::HOME);
    let user = env.path(&var::PYTHONUSERBASE).or_else(|| Some(home.as_ref()?.join(".local")));
    let prefixes = [conda, env.path(&var::VIRTUAL_ENV), user].into_iter().flatten();
    let mut targets: Vec<_> = prefixes.flat_map(|prefix| package_folders(&prefix)).collect();
    // A process always has a home. An empty environment must give the same settings on every machine.
    if let Some(home) = home {
        targets.push(home.join(OWN_TARGET));
        targets.extend(SYSTEM_PREFIXES.iter().flat_map(|prefix| package_folders(Path::new(prefix))));
    }
    usual.extend(targets.iter().flat_map(|target| WHEEL_FOLDERS.map(|folder| target.join(folder))));

    let mut folders = Vec::from_iter(env.path(&var::CELER_NVRTC_DIR));
    for folder in usual {
        if folder.is_dir() && !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    folders
}

/// Where a prefix's Pythons may keep their packages, in a fixed order.
fn package_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let mut pythons: Vec<_> = entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"))
        .map(|entry| entry.path())
        .collect();
    pythons.sort();
    pythons
        .iter()
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
        .collect()
}
