//! The CPU backend's NEON kernels, on an emulated Arm processor.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Outcome;
use crate::process;
use crate::workspace::Workspace;

const ARM: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const MISSING: &str = "needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, and `rustup target add \
     aarch64-unknown-linux-gnu` or such a toolchain in target/ci-arm";

/// The quick conformance suite, with the i8mm instructions and with dot products alone.
pub(crate) fn under_qemu(workspace: &Workspace) -> Result<Outcome> {
    let own = process::read(Command::new("rustc").arg("--print=sysroot")).unwrap_or_default();
    let toolchains = [PathBuf::from(own.trim()), workspace.target.join("ci-arm")];
    let toolchain = toolchains.iter().find(|folder| folder.join("lib/rustlib").join(ARM).is_dir());
    let has_tools = ["qemu-aarch64", LINKER].iter().all(|tool| process::starts(&mut Command::new(tool)));
    let Some(toolchain) = toolchain.filter(|_| has_tools) else { return Ok(Outcome::Skipped(MISSING)) };
    for processor in ["max", "neoverse-n1"] {
        let mut test = process::cargo_at(toolchain.join("bin/cargo"));
        test.current_dir(&workspace.root).env("RUSTC", toolchain.join("bin/rustc"));
        test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
        let runner = format!("qemu-aarch64 -cpu {processor} -L /usr/aarch64-linux-gnu");
        test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner);
        test.args([
            "test",
            "--package",
            "celer-backend-cpu",
            "--test",
            "it",
            "--target",
            ARM,
            "--target-dir",
        ]);
        test.arg(workspace.target.join("arm")).args([
            "--",
            "--exact",
            "conformance::the_best_level_conforms",
        ]);
        let output = process::read(&mut test)?;
        ensure!(output.contains("ok. 1 passed"), "the test did not run:\n{output}");
    }
    Ok(Outcome::Passed)
}
