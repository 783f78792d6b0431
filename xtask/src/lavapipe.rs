//! Finds lavapipe, Mesa's Vulkan driver that runs on the CPU.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::workspace::Workspace;

pub(crate) const MISSING: &str = "needs lavapipe: micromamba create --prefix ./target/ci-lavapipe --channel \
                                  conda-forge mesa-lavapipe=26.2.3 libvulkan-loader";

/// The loader's variables for a list of drivers: today's, and the one that older loaders read.
const DRIVER_LISTS: [&str; 2] = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"];

/// Makes lavapipe the only Vulkan driver that a command sees, and says whether it was found.
pub(crate) fn select(workspace: &Workspace, command: &mut Command) -> Result<bool> {
    let named =
        DRIVER_LISTS.iter().filter_map(env::var_os).flat_map(|list| Vec::from_iter(env::split_paths(&list)));
    let prefixes = [
        Some(workspace.target.join("ci-lavapipe")),
        env::var_os("CONDA_PREFIX").map(PathBuf::from),
        Some("/usr".into()),
    ];
    let folders =
        prefixes.into_iter().flatten().flat_map(|prefix| prefix.join("share/vulkan/icd.d").read_dir());
    let installed = folders.flatten().flatten().map(|entry| entry.path());
    let names = ["lvp_icd.json".into(), format!("lvp_icd.{}.json", env::consts::ARCH)];
    let Some(manifest) = named.chain(installed).find(|path| names.iter().any(|name| path.ends_with(name)))
    else {
        return Ok(false);
    };
    command.envs(DRIVER_LISTS.map(|name| (name, &manifest)));

    // A loader that came with it gets a folder to itself, so that its neighbours replace no other library.
    let prefix = manifest.ancestors().nth(4).unwrap_or(Path::new("/"));
    if let Ok(loader) = fs::read(prefix.join("lib/libvulkan.so.1")) {
        let folder = workspace.target.join("tmp/vulkan-loader");
        let copy = folder.join("libvulkan.so.1");
        // Rewriting it would crash a process that has it loaded.
        if fs::read(&copy).ok().as_ref() != Some(&loader) {
            fs::create_dir_all(&folder)?;
            fs::write(copy, loader)?;
        }
        let others = env::var_os("LD_LIBRARY_PATH").map(|path| Vec::from_iter(env::split_paths(&path)));
        command.env("LD_LIBRARY_PATH", env::join_paths(others.into_iter().flatten().chain([folder]))?);
    }
    Ok(true)
}
