//! What can be checked of the Metal backend with no Apple GPU.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::Outcome;
use super::tools::run_ignored;
use crate::workspace::Workspace;
use crate::{lavapipe, process};

const APPLE: &str = "aarch64-apple-darwin";

/// Every kernel variant through naga's translation to the Metal Shading Language.
pub(crate) fn msl(workspace: &Workspace) -> Result<Outcome> {
    run_ignored(workspace.cargo(&["test", "--workspace", "--lib"]), "msl::every_variant")
}

/// The backend, with its Apple-only code, type-checked and linted for a Mac.
pub(crate) fn apple(workspace: &Workspace) -> Result<Outcome> {
    let own = process::read(Command::new("rustc").arg("--print=sysroot")).unwrap_or_default();
    let toolchains = [PathBuf::from(own.trim()), workspace.target.join("ci-apple")];
    let Some(toolchain) = toolchains.iter().find(|folder| folder.join("lib/rustlib").join(APPLE).is_dir())
    else {
        return Ok(Outcome::Skipped(
            "needs Apple's standard library: rustup target add aarch64-apple-darwin",
        ));
    };
    // Cargo finds clippy and rustc on the path. A folder of its own keeps another compiler's work apart.
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([toolchain.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
    let mut clippy = process::cargo_at(toolchain.join("bin/cargo-clippy"));
    clippy.current_dir(&workspace.root).env("PATH", path).env("CARGO", toolchain.join("bin/cargo"));
    clippy.args(["clippy", "--package", "celer-backend-metal", "--target", APPLE, "--target-dir"]);
    process::run(clippy.arg(workspace.target.join("apple")).args(["--", "-Dwarnings"]))
        .map(|()| Outcome::Passed)
}

/// The quick conformance suite, the backend's errors, and the oracle cases with the most kinds of op.
pub(crate) fn on_lavapipe(workspace: &Workspace) -> Result<Outcome> {
    let mut test = workspace.cargo(&["test", "--workspace", "--lib"]);
    if !lavapipe::select(workspace, &mut test)? {
        return Ok(Outcome::Skipped(lavapipe::MISSING));
    }
    run_ignored(test, "tests::vulkan::")?;
    // Building celer in any other way would resolve other features than `tests` did, and compile it all again.
    process::read(&mut workspace.cargo(&["test", "--workspace", "--test", "it", "--no-run"]))?;
    let mut doctor = Command::new(workspace.target.join("debug/celer"));
    lavapipe::select(workspace, doctor.current_dir(&workspace.root))?;
    doctor.args(["doctor", "--backend", "vulkan", "--oracle", "testdata/oracle"]);
    doctor.args(["--filter", "oracle/mlx_qwen3_5_moe_q4", "--filter", "oracle/gpt_oss_mxfp4"]);
    process::run(&mut doctor).map(|()| Outcome::Passed)
}

/// The quick conformance suite and every oracle case.
pub(crate) fn every_case(workspace: &Workspace) -> Result<Outcome> {
    let mut emulate = workspace.cargo(&["xtask", "emulate", "vulkan", "--"]);
    if !lavapipe::select(workspace, &mut emulate)? {
        return Ok(Outcome::Skipped(lavapipe::MISSING));
    }
    process::run(emulate.args(["doctor", "--quick", "--oracle", "testdata/oracle"])).map(|()| Outcome::Passed)
}
