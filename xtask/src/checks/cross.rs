//! Finds a Rust that can compile for another platform.

use std::path::PathBuf;
use std::process::Command;

use crate::process;
use crate::workspace::Workspace;

/// The folder of the usual toolchain or else of `.ci/run`'s, if it has this target's standard library.
pub(super) fn toolchain(workspace: &Workspace, target: &str) -> Option<PathBuf> {
    let own = process::read(Command::new("rustc").arg("--print=sysroot")).unwrap_or_default();
    let toolchains = [PathBuf::from(own.trim()), workspace.target.join("ci-rust")];
    toolchains.into_iter().find(|folder| folder.join("lib/rustlib").join(target).is_dir())
}
