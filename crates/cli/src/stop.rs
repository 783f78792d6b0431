//! The signals that ask a command to stop, for the commands that have unfinished files to delete.

use std::io::IsTerminal;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Runs `react` on another thread at Ctrl-C, SIGTERM or a hang-up, in place of ending the process.
///
/// Further signals do nothing. A closing terminal and `timeout` each send two, and the second must not cut the
/// cleaning short.
pub(crate) fn on_signal(react: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut wanted = vec![SIGINT, SIGTERM];
    if !outlives_hang_ups() {
        wanted.push(SIGHUP);
    }
    let mut signals = Signals::new(wanted).context("cannot catch signals")?;
    std::thread::spawn(move || {
        if signals.forever().next().is_some() {
            react();
        }
    });
    Ok(())
}

/// Whether the command was started under `nohup`, which catching SIGHUP would undo.
fn outlives_hang_ups() -> bool {
    let ignored = std::fs::read_to_string("/proc/self/status").ok().and_then(|status| {
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
        u128::from_str_radix(mask.trim(), 16).ok()
    });
    match ignored {
        Some(mask) => mask & (1 << (SIGHUP - 1)) != 0,
        // macOS has no such file, but `nohup` always takes stderr off the terminal.
        None => !std::io::stderr().is_terminal(),
    }
}
