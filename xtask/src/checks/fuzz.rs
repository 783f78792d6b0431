//! The fuzz targets, which no ordinary build compiles.

use anyhow::Result;

use super::Outcome;
use crate::process;
use crate::workspace::Workspace;

/// The flags that `docs/limits.md` gives. Stable Rust has no sanitizers, and the parsers have no unsafe code.
const BUILD: [&str; 5] = [
    "--sanitizer=none",
    "--features=libfuzzer",
    "--codegen-units=16",
    "--debug-assertions",
    "--strip-dead-code",
];
/// A template may take half a minute by right.
const LIMITS: [&str; 4] = ["-max_total_time=120", "-timeout=60", "-rss_limit_mb=2048", "-max_len=256"];

/// Lints the entry points. The library behind them is in the workspace, where the other checks reach it.
pub(crate) fn entry_points(workspace: &Workspace) -> Result<Outcome> {
    if !process::starts(&mut workspace.cargo(&["clippy"])) {
        return Ok(Outcome::Skipped("needs clippy: rustup component add clippy"));
    }
    // The features of the `clippy` check and one more, so that little is checked twice.
    let mut clippy =
        workspace.cargo(&["clippy", "--workspace", "--all-targets", "--features=celer-fuzz/targets"]);
    process::run(clippy.args(["--", "-Dwarnings"])).map(|()| Outcome::Passed)
}

/// Fuzzes each target for two minutes.
pub(crate) fn every_target(workspace: &Workspace) -> Result<Outcome> {
    if !process::starts(&mut workspace.cargo(&["fuzz"])) {
        return Ok(Outcome::Skipped("needs cargo-fuzz and a C++ compiler: cargo install cargo-fuzz"));
    }
    for target in process::read(&mut workspace.cargo(&["fuzz", "list"]))?.lines() {
        let mut fuzz = workspace.cargo(&["fuzz", "run", target]);
        fuzz.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1").env("CARGO_PROFILE_RELEASE_STRIP", "false");
        process::run(fuzz.args(BUILD).arg("--").args(LIMITS))?;
    }
    Ok(Outcome::Passed)
}
