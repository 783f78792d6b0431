//! What can be checked of the Metal backend with no Apple GPU.

use std::process::Command;

use anyhow::{Context, Result};

use super::tools::NO_CLIPPY;
use super::{cross, passes};
use crate::lavapipe::{self, Lavapipe};
use crate::outcome::Outcome;
use crate::process;
use crate::runner::{Inputs, Job, JobRunner};
use crate::workspace::Workspace;

const ORACLE: &str = "testdata/oracle";
/// The reference checkpoints with the most kinds of op.
const ORACLE_CASES: [&str; 5] = [
    "oracle/mlx_qwen3_5_moe_q4",
    "oracle/mlx_nemotron_h_q4",
    "oracle/gpt_oss_mxfp4",
    "oracle/pooled/mpnet",
    "oracle/vision/qwen3_vl_moe",
];
const APPLE: &str = "aarch64-apple-darwin";

/// Every kernel variant through naga's translation to the Metal Shading Language.
pub(crate) fn msl(runner: &JobRunner) -> Result<Outcome> {
    runner.run(runner.ignored_tests("msl::every_variant", &Inputs::default())?)
}

/// The backend, with its Apple-only code, type-checked and linted for a Mac.
pub(crate) fn apple(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    let Some(toolchain) = cross::toolchain(workspace, APPLE) else {
        return Ok(Outcome::skipped(
            "needs Apple's standard library: rustup target add aarch64-apple-darwin",
        ));
    };
    if !toolchain.join("bin/cargo-clippy").is_file() {
        return Ok(Outcome::skipped(NO_CLIPPY));
    }
    // Cargo finds clippy and rustc on the path.
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([toolchain.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
    let mut clippy = process::outside_xtask(toolchain.join("bin/cargo-clippy"));
    clippy.current_dir(&workspace.root).env("PATH", path).env("CARGO", toolchain.join("bin/cargo"));
    clippy.args(["clippy", "--package", "celer-backend-metal", "--target", APPLE, "--target-dir"]);
    passes(clippy.arg(workspace.other_target()).args(["--", "-Dwarnings"]))
}

/// The quick conformance suite, the backend's errors, and some reference checkpoints.
pub(crate) fn on_lavapipe(runner: &JobRunner) -> Result<Outcome> {
    let Some(lavapipe) = with_validation(runner.workspace) else {
        return Ok(Outcome::skipped(lavapipe::MISSING));
    };
    let driver = lavapipe.inputs();
    let mut jobs = runner.ignored_tests("tests::vulkan::", &driver)?;
    jobs.extend(runner.ignored_tests("_on_vulkan", &driver)?);
    for case in ORACLE_CASES {
        jobs.push(doctor(runner, case, &driver)?);
    }
    for job in &mut jobs {
        lavapipe.select(&mut job.command)?;
    }
    runner.run(jobs)
}

/// Runs a reference checkpoint through the `celer` that was built for the command's tests.
fn doctor(runner: &JobRunner, case: &str, driver: &Inputs) -> Result<Job> {
    let root = &runner.workspace.root;
    let cli_tests = runner.test_binaries()?.iter().find(|binary| binary.package == "cli");
    let celer = cli_tests.and_then(|binary| binary.programs.first()).context("celer was not built")?;
    let mut doctor = Command::new(celer);
    doctor.current_dir(root).args(["doctor", "--backend", "vulkan", "--oracle", ORACLE, "--filter", case]);

    let mut inputs = driver.clone();
    inputs.executable(celer);
    for file in runner.workspace.files.iter().filter(|file| file.starts_with(ORACLE)) {
        inputs.file(&root.join(file));
    }
    Ok(Job::new(format!("vulkan {case}"), doctor, inputs).must_print(case))
}

/// The full conformance suite and every oracle case.
pub(crate) fn every_case(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if with_validation(workspace).is_none() {
        return Ok(Outcome::skipped(lavapipe::MISSING));
    }
    let mut emulate = workspace.cargo(&["xtask", "emulate", "vulkan", "--"]);
    passes(emulate.args(["doctor", "--oracle", ORACLE]))
}

fn with_validation(workspace: &Workspace) -> Option<Lavapipe> {
    Lavapipe::find(workspace).filter(|lavapipe| lavapipe.layer().is_some())
}
