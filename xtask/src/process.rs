//! Running other programs.

use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};

/// The cargo that started this program.
pub(crate) fn cargo() -> Command {
    outside_xtask(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// A command that is not told about xtask's own package.
pub(crate) fn outside_xtask(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // `cargo run` describes xtask's package in these. Some build scripts watch them, and would
    // rebuild at each change between a cargo started here and one started from the shell.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// Whether a program is installed and starts.
pub(crate) fn starts(command: &mut Command) -> bool {
    version(command).is_some()
}

/// What a program says of its version, if it is installed and starts.
pub(crate) fn version(command: &mut Command) -> Option<String> {
    read(command.arg("--version")).ok()
}

/// Runs a command with its output shown, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start `{}`", line(command)))?;
    ensure!(status.success(), "`{}` failed ({status})", line(command));
    Ok(())
}

/// Runs a command and returns its stdout. A failure carries all that it printed.
pub(crate) fn read(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot start `{}`", line(command)))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{}` failed ({})\n{stdout}{stderr}", line(command), output.status);
    Ok(stdout.into_owned())
}

/// The command as one would type it.
pub(crate) fn line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Gives each part a thread, and returns their results in order.
pub(crate) fn at_once<T: Send, R: Send>(
    parts: impl IntoIterator<Item = T>,
    run: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let running = Vec::from_iter(parts.into_iter().map(|part| scope.spawn(|| run(part))));
        running.into_iter().map(|part| part.join().unwrap_or_else(|why| panic::resume_unwind(why))).collect()
    })
}
