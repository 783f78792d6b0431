//! The CPU backend's NEON kernels, on an emulated Arm processor.

use std::process::Command;

use anyhow::{Result, ensure};

use super::{Outcome, cross, side_by_side};
use crate::process;
use crate::workspace::Workspace;

const ARM: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const MISSING: &str = "needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, and `rustup target add \
     aarch64-unknown-linux-gnu`";

/// qemu's processors, how the backend must describe each, and its tests. SVE and signed pointers would only slow
/// qemu down.
const PROCESSORS: [(&str, &str, &[&str]); 2] = [
    ("max,sve=off,pauth=off", "i8mm", &["the_best_level_conforms"]),
    ("neoverse-n1", "dotprod", &["the_best_level_conforms_in_f32", "integer_products_conform"]),
];

/// The quick conformance suite at both precisions, and integer products with and without the i8mm instructions.
pub(crate) fn under_qemu(workspace: &Workspace) -> Result<Outcome> {
    let has_tools = ["qemu-aarch64", LINKER].iter().all(|tool| process::starts(&mut Command::new(tool)));
    let Some(toolchain) = cross::toolchain(workspace, ARM).filter(|_| has_tools) else {
        return Ok(Outcome::Skipped(MISSING));
    };
    side_by_side(PROCESSORS, |(processor, feature, tests)| {
        let mut test = process::cargo_at(toolchain.join("bin/cargo"));
        test.current_dir(&workspace.root).env("RUSTC", toolchain.join("bin/rustc"));
        test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
        let runner = format!("qemu-aarch64 -cpu {processor} -L /usr/aarch64-linux-gnu");
        test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner);
        test.args(["test", "--package", "celer-backend-cpu", "--test", "it", "--target", ARM]);
        test.arg("--target-dir").arg(workspace.other_target());
        test.args(["--", "--show-output", "--exact"]);
        test.args(tests.iter().map(|name| format!("conformance::{name}")));
        let output = process::read(&mut test)?;
        ensure!(
            output.contains(&format!("ok. {} passed", tests.len())) && output.contains(feature),
            "{feature} was not tested:\n{output}"
        );
        Ok(Outcome::Passed)
    })
}
