//! Records the commit, for benchmark results.

use std::path::Path;
use std::process::Command;

fn main() {
    for path in ["..", "../../.git/logs/HEAD"].into_iter().filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={path}");
    }
    let describe = ["describe", "--always", "--abbrev=8", "--exclude=*"];
    // Unlike `describe --dirty`, this takes no lock on the index.
    let changes = ["--no-optional-locks", "status", "--porcelain", "--untracked-files=no"];
    let commit = git(&describe).unwrap_or_else(|| "unknown".into());
    let dirty = if git(&changes).is_some_and(|list| !list.is_empty()) { "-dirty" } else { "" };
    println!("cargo::rustc-env=BUILD_COMMIT={commit}{dirty}");
}

fn git(args: &[&str]) -> Option<String> {
    let output = Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}
