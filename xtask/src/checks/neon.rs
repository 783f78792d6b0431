//! The CPU backend's NEON kernels, on an emulated Arm processor.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::cross;
use crate::outcome::Outcome;
use crate::process;
use crate::runner::{Job, JobRunner, TestBinary};
use crate::workspace::Workspace;

const QEMU: &str = "qemu-aarch64";
/// Where Debian's cross toolchain keeps Arm's C library.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";
const ARM: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const MISSING: &str = "needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, and `rustup target add \
     aarch64-unknown-linux-gnu`";

struct Processor {
    /// As qemu names it.
    model: &'static str,
    /// How the backend must describe it.
    feature: &'static str,
    tests: &'static [&'static str],
}

// SVE and signed pointers would only slow qemu down.
const WITH_I8MM: Processor =
    Processor { model: "max,sve=off,pauth=off", feature: "i8mm", tests: &["the_best_level_conforms"] };
const WITH_DOTPROD: Processor =
    Processor { model: "neoverse-n1", feature: "dotprod", tests: &["integer_matmuls_conform"] };

/// The quick conformance suite, and integer matmuls with and without the i8mm instructions.
pub(crate) fn fast_path(runner: &JobRunner) -> Result<Outcome> {
    under_qemu(runner, &[WITH_I8MM, WITH_DOTPROD])
}

/// The same, and the quick suite in f32 too.
pub(crate) fn both_precisions(runner: &JobRunner) -> Result<Outcome> {
    let tests = &["the_best_level_conforms_in_f32", "integer_matmuls_conform"];
    under_qemu(runner, &[WITH_I8MM, Processor { tests, ..WITH_DOTPROD }])
}

fn under_qemu(runner: &JobRunner, processors: &[Processor]) -> Result<Outcome> {
    let has_tools = process::starts(&mut Command::new(QEMU))
        && process::starts(&mut Command::new(LINKER))
        && Path::new(SYSROOT).join("lib/libc.so").is_file();
    if !has_tools {
        return Ok(Outcome::skipped(MISSING));
    }
    let Some(toolchain) = cross::toolchain(runner.workspace, ARM) else {
        return Ok(Outcome::skipped(MISSING));
    };
    let binary = build(runner.workspace, &toolchain)?;
    let mut inputs = runner.inputs_of(&binary);
    inputs.version(&mut Command::new(QEMU));
    inputs.installation(&Path::new(SYSROOT).join("lib"));

    let mut jobs = Vec::new();
    for Processor { model, feature, tests } in processors {
        let mut qemu = Command::new(QEMU);
        qemu.current_dir(&binary.folder).args(["-cpu", model, "-L", SYSROOT]).arg(&binary.path);
        qemu.args(["--show-output", "--exact"]).args(tests.iter().map(|name| format!("conformance::{name}")));
        let job = Job::new(format!("neon with {feature}"), qemu, inputs.clone());
        jobs.push(job.must_print(format!("ok. {} passed", tests.len())).must_print(*feature));
    }
    runner.run(jobs)
}

fn build(workspace: &Workspace, toolchain: &Path) -> Result<TestBinary> {
    let mut test = process::outside_xtask(toolchain.join("bin/cargo"));
    test.current_dir(&workspace.root).env("RUSTC", toolchain.join("bin/rustc"));
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
    test.args(["test", "--package", "celer-backend-cpu", "--test", "it", "--target", ARM]);
    test.arg("--target-dir").arg(workspace.other_target());
    TestBinary::build(workspace, &mut test)?.pop().context("cargo built no tests")
}
