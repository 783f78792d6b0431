//! Finds lavapipe, Mesa's Vulkan driver that runs on the CPU, and Khronos's validation layer.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::runner::Inputs;
use crate::workspace::Workspace;

pub(crate) const MISSING: &str = "needs lavapipe and the validation layer: micromamba create --prefix \
     ./target/ci-lavapipe --channel conda-forge mesa-lavapipe=26.2.3 libvulkan-loader vulkan-validation-layers";

/// The loader's variables for a list of drivers: today's, and the one that older loaders read.
const DRIVER_LISTS: [&str; 2] = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"];

/// The layer's settings: it watches for races between commands too, and stops the process at its first error.
const VALIDATION: [(&str, &str); 4] = [
    ("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation"),
    ("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true"),
    ("VK_KHRONOS_VALIDATION_DEBUG_ACTION", "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK"),
    // naga gives every array a stride, which only some may have. Drivers accept that, and wgpu mutes it too.
    ("VK_KHRONOS_VALIDATION_MESSAGE_ID_FILTER", "VUID-StandaloneSpirv-None-10684"),
];

pub(crate) struct Lavapipe {
    manifest: PathBuf,
    prefix: PathBuf,
    /// For our copies of what the loader reads.
    folder: PathBuf,
}

impl Lavapipe {
    pub(crate) fn find(workspace: &Workspace) -> Option<Self> {
        let named = DRIVER_LISTS
            .iter()
            .filter_map(env::var_os)
            .flat_map(|list| Vec::from_iter(env::split_paths(&list)));
        let prefixes = [
            Some(workspace.target.join("ci-lavapipe")),
            env::var_os("CONDA_PREFIX").map(PathBuf::from),
            Some("/usr".into()),
        ];
        let folders =
            prefixes.into_iter().flatten().flat_map(|prefix| prefix.join("share/vulkan/icd.d").read_dir());
        let installed = folders.flatten().flatten().map(|entry| entry.path());
        let names = ["lvp_icd.json".into(), format!("lvp_icd.{}.json", env::consts::ARCH)];
        let manifest = named.chain(installed).find(|path| names.iter().any(|name| path.ends_with(name)))?;
        let prefix = manifest.ancestors().nth(4).unwrap_or(Path::new("/")).into();
        Some(Self { manifest, prefix, folder: workspace.target.join("tmp/vulkan") })
    }

    /// The manifest of the validation layer, if that is installed beside it.
    pub(crate) fn layer(&self) -> Option<String> {
        fs::read_to_string(self.prefix.join("share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json"))
            .ok()
    }

    /// What changes when the driver, the loader or the layer does.
    pub(crate) fn inputs(&self) -> Inputs {
        let mut inputs = Inputs::default();
        inputs.file(&self.manifest);
        for folder in ["lib", "lib64", "share/vulkan/explicit_layer.d"] {
            inputs.installation(&self.prefix.join(folder));
        }
        inputs
    }

    /// Makes it the only Vulkan driver that a command sees.
    pub(crate) fn select<'a>(&self, command: &'a mut Command) -> Result<&'a mut Command> {
        command.envs(DRIVER_LISTS.map(|name| (name, &self.manifest)));
        // A loader that came with it gets a folder to itself, so that its neighbours replace no other library.
        if let Ok(loader) = fs::read(self.prefix.join("lib/libvulkan.so.1")) {
            self.keep("libvulkan.so.1", &loader)?;
            let others = env::var_os("LD_LIBRARY_PATH").map(|path| Vec::from_iter(env::split_paths(&path)));
            let folders = others.into_iter().flatten().chain([self.folder.clone()]);
            command.env("LD_LIBRARY_PATH", env::join_paths(folders)?);
        }
        if let Some(mut layer) = self.layer() {
            // For the same reason, the layer's library is named by its whole path.
            const LIBRARY: &str = "libVkLayer_khronos_validation.so";
            let library = self.prefix.join("lib").join(LIBRARY);
            if library.is_file() {
                layer = layer.replace(&format!("\"{LIBRARY}\""), &serde_json::to_string(&library)?);
            }
            self.keep("validation.json", layer.as_bytes())?;
            command.env("VK_LAYER_PATH", &self.folder).envs(VALIDATION);
        }
        Ok(command)
    }

    fn keep(&self, name: &str, bytes: &[u8]) -> Result<()> {
        // Rewriting a library would crash a process that has it loaded.
        if !fs::read(self.folder.join(name)).is_ok_and(|kept| kept == bytes) {
            fs::create_dir_all(&self.folder)?;
            fs::write(self.folder.join(name), bytes)?;
        }
        Ok(())
    }
}
