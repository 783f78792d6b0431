//! The fuzz targets, which no ordinary build compiles.

use anyhow::Result;

use crate::outcome::Outcome;
use crate::process;
use crate::runner::JobRunner;
use crate::workspace::{Role, Workspace};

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

/// Makes clippy lint the entry points too. The library behind them needs no flag.
pub(super) fn entry_points_flag(workspace: &Workspace) -> Option<String> {
    workspace.with_role(Role::Fuzz).next().map(|fuzz| format!("--features={}/targets", fuzz.name))
}

/// Fuzzes each target for two minutes.
pub(crate) fn every_target(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if !process::starts(&mut workspace.cargo(&["fuzz"])) {
        return Ok(Outcome::skipped("needs cargo-fuzz and a C++ compiler: cargo install cargo-fuzz"));
    }
    for target in process::read(&mut workspace.cargo(&["fuzz", "list"]))?.lines() {
        let mut fuzz = workspace.cargo(&["fuzz", "run", target]);
        fuzz.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1").env("CARGO_PROFILE_RELEASE_STRIP", "false");
        process::run(fuzz.args(BUILD).arg("--").args(LIMITS))?;
    }
    Ok(Outcome::Passed)
}
