//! What can be checked of the Metal backend with no Apple GPU.

use std::process::Command;

use anyhow::Result;

use super::tools::run_ignored;
use super::{Outcome, cross};
use crate::lavapipe::{self, Lavapipe};
use crate::process;
use crate::workspace::Workspace;

const APPLE: &str = "aarch64-apple-darwin";

/// Every kernel variant through naga's translation to the Metal Shading Language.
pub(crate) fn msl(workspace: &Workspace) -> Result<Outcome> {
    run_ignored(workspace.cargo(&["test", "--workspace", "--lib"]), "msl::every_variant")
}

/// The backend, with its Apple-only code, type-checked and linted for a Mac.
pub(crate) fn apple(workspace: &Workspace) -> Result<Outcome> {
    let Some(toolchain) = cross::toolchain(workspace, APPLE) else {
        return Ok(Outcome::Skipped(
            "needs Apple's standard library: rustup target add aarch64-apple-darwin",
        ));
    };
    // Cargo finds clippy and rustc on the path.
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([toolchain.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
    let mut clippy = process::cargo_at(toolchain.join("bin/cargo-clippy"));
    clippy.current_dir(&workspace.root).env("PATH", path).env("CARGO", toolchain.join("bin/cargo"));
    clippy.args(["clippy", "--package", "celer-backend-metal", "--target", APPLE, "--target-dir"]);
    process::run(clippy.arg(workspace.other_target()).args(["--", "-Dwarnings"])).map(|()| Outcome::Passed)
}

/// The quick conformance suite, the backend's errors, and the oracle cases with the most kinds of op.
pub(crate) fn on_lavapipe(workspace: &Workspace) -> Result<Outcome> {
    let Some(lavapipe) = with_validation(workspace) else { return Ok(Outcome::Skipped(lavapipe::MISSING)) };
    let mut test = workspace.cargo(&["test", "--workspace", "--lib"]);
    lavapipe.select(&mut test)?;
    run_ignored(test, "tests::vulkan::")?;
    // Building celer in any other way would resolve other features than `tests` did, and compile it all again.
    process::read(&mut workspace.cargo(&["test", "--workspace", "--test", "it", "--no-run"]))?;
    let mut doctor = Command::new(workspace.target.join("debug/celer"));
    doctor.current_dir(&workspace.root).args([
        "doctor",
        "--backend",
        "vulkan",
        "--oracle",
        "testdata/oracle",
    ]);
    doctor.args(["--filter", "oracle/mlx_qwen3_5_moe_q4", "--filter", "oracle/gpt_oss_mxfp4"]);
    process::run(lavapipe.select(&mut doctor)?).map(|()| Outcome::Passed)
}

/// The full conformance suite and every oracle case.
pub(crate) fn every_case(workspace: &Workspace) -> Result<Outcome> {
    if with_validation(workspace).is_none() {
        return Ok(Outcome::Skipped(lavapipe::MISSING));
    }
    let mut emulate = workspace.cargo(&["xtask", "emulate", "vulkan", "--"]);
    process::run(emulate.args(["doctor", "--oracle", "testdata/oracle"])).map(|()| Outcome::Passed)
}

fn with_validation(workspace: &Workspace) -> Option<Lavapipe> {
    Lavapipe::find(workspace).filter(|lavapipe| lavapipe.layer().is_some())
}
