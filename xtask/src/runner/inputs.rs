//! A digest of everything that decides how a job ends.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use celer_env_config::{PREFIXES, VARIABLES};

use crate::process;

/// The variables that the system, Rust, the test libraries and the outside tools read. celer's own are declared in
/// `crates/env-config`. The whole environment won't do, because it differs between two terminals.
const OUTSIDE_VARIABLES: &[&str] =
    &["CC", "CPATH", "CPLUS_INCLUDE_PATH", "CXX", "HOME", "LANG", "PATH", "TMPDIR", "TZ"];
const OUTSIDE_PREFIXES: &[&str] = &[
    "AMD_",
    "CARGO",
    "CUDA",
    "DYLD_",
    "GALLI",
    "HIP",
    "HSA_",
    "LC_",
    "LD_",
    "LP_",
    "MESA_",
    "PROPTEST_",
    "QEMU_",
    "RAYON_",
    "ROC",
    "RUST",
    "TOKENIZERS_",
    "VK_",
    "WGPU_",
];

/// A file counts by its size and times, as it does for cargo, since the test binaries come to gigabytes. Any
/// difference counts as a change, so an older version that is put back counts too.
#[derive(Clone, Default)]
pub(crate) struct Inputs(DefaultHasher);

impl Inputs {
    /// A file that cargo wrote.
    pub(crate) fn executable(&mut self, path: &Path) {
        path.hash(&mut self.0);
        if let Ok(metadata) = fs::metadata(path) {
            metadata.len().hash(&mut self.0);
            metadata.modified().ok().hash(&mut self.0);
        }
    }

    /// Any other file, which may be missing.
    pub(crate) fn file(&mut self, path: &Path) {
        self.executable(path);
        // An archive or `cp -p` can set the time of modification, but not this one. It also moves when cargo makes a
        // hard link, so it is no use for executables.
        #[cfg(unix)]
        if let Ok(metadata) = fs::metadata(path) {
            use std::os::unix::fs::MetadataExt;
            metadata.ctime().hash(&mut self.0);
            metadata.ctime_nsec().hash(&mut self.0);
        }
    }

    /// Where an outside tool is installed: a file, or a folder with each of its entries.
    pub(crate) fn installation(&mut self, path: &Path) {
        self.file(path);
        let mut entries: Vec<_> =
            path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        entries.sort();
        for entry in entries {
            self.file(&entry);
        }
    }

    /// What a program says of its version.
    pub(crate) fn version(&mut self, program: &mut Command) {
        process::version(program).hash(&mut self.0);
    }

    pub(crate) fn include(&mut self, other: &Self) {
        other.0.finish().hash(&mut self.0);
    }

    pub(super) fn command(&mut self, command: &Command) {
        process::line(command).hash(&mut self.0);
        command.get_current_dir().hash(&mut self.0);
        Vec::from_iter(command.get_envs()).hash(&mut self.0);
    }

    pub(super) fn environment(&mut self) {
        let variables: BTreeMap<_, _> =
            env::vars_os().filter(|(name, _)| is_read(&name.to_string_lossy())).collect();
        variables.hash(&mut self.0);
    }

    pub(super) fn digest(&self) -> String {
        format!("{:016x}", self.0.finish())
    }
}

fn is_read(name: &str) -> bool {
    VARIABLES.iter().any(|variable| variable.name.eq_ignore_ascii_case(name))
        || OUTSIDE_VARIABLES.contains(&name)
        || PREFIXES.iter().chain(OUTSIDE_PREFIXES).any(|prefix| name.starts_with(prefix))
}
