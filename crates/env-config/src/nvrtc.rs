//! The folders where toolkits, conda and pip put NVRTC.

use std::path::{Path, PathBuf};

use crate::declarations as var;
use crate::environment::Environment;

/// Where NVIDIA's wheels unpack the library, for CUDA 13 and for CUDA 12.
const WHEEL_FOLDERS: [&str; 2] = ["site-packages/nvidia/cu13/lib", "site-packages/nvidia/cuda_nvrtc/lib"];

/// The folder that the user named, whether or not it exists, and then the usual ones that do exist.
pub(crate) fn search_path(env: &Environment) -> Vec<PathBuf> {
    let mut usual = Vec::new();
    for toolkit in [&var::CUDA_HOME, &var::CUDA_PATH].into_iter().filter_map(|variable| env.path(variable)) {
        usual.extend([toolkit.join("lib64"), toolkit.join("lib")]);
    }
    let conda = env.path(&var::CONDA_PREFIX);
    usual.extend(conda.iter().map(|prefix| prefix.join("lib")));
    let user = env.path(&var::PYTHONUSERBASE).or_else(|| Some(env.path(&var::HOME)?.join(".local")));
    for prefix in [conda, env.path(&var::VIRTUAL_ENV), user].iter().flatten() {
        usual.extend(
            pythons(prefix).iter().flat_map(|python| WHEEL_FOLDERS.map(|folder| python.join(folder))),
        );
    }

    let mut folders = Vec::from_iter(env.path(&var::CELER_NVRTC_DIR));
    for folder in usual {
        if folder.is_dir() && !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    folders
}

/// The `lib/python3.N` folders of a prefix, in a fixed order.
fn pythons(prefix: &Path) -> Vec<PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let mut pythons: Vec<_> = entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"))
        .map(|entry| entry.path())
        .collect();
    pythons.sort();
    pythons
}
