//! Looks for other work that would spoil a measurement.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process;

/// These take the cores and the memory bus, which an integrated GPU shares.
const COMPILERS: &[&str] = &[
    "cargo",
    "rustc",
    "clippy-driver",
    "clang",
    "clang++",
    "hipcc",
    "nvcc",
    "ptxas",
    "cc1",
    "cc1plus",
    "ld",
    "lld",
    "rust-lld",
    "mold",
];

/// What is in the way, if anything is, when `own` processes of ours may be using the GPU.
pub(super) fn disturbance(own: usize, amd_processes: &Path) -> Result<Option<String>> {
    let table = process::read(Command::new("ps").args(["-A", "-o", "pid=,ppid=,stat=,comm="]))
        .context("`ps` is needed to see whether the machine is idle")?;
    if let Some(name) = compiler(&table, std::process::id()) {
        return Ok(Some(format!("{name} is running")));
    }
    if gpu_processes(amd_processes) > own {
        return Ok(Some("another process is using the GPU".into()));
    }
    Ok(None)
}

/// A live compiler in `ps`'s table, other than a cargo that is only waiting for this process.
fn compiler(table: &str, this: u32) -> Option<&str> {
    let rows = table.lines().filter_map(|line| {
        let mut fields = line.split_whitespace();
        let [pid, parent] = [fields.next()?.parse::<u32>().ok()?, fields.next()?.parse().ok()?];
        let is_zombie = fields.next()?.starts_with('Z');
        let name = fields.last()?.rsplit('/').next()?;
        (!is_zombie).then_some((pid, (parent, name)))
    });
    let mut processes: BTreeMap<_, _> = rows.collect();
    iter::successors(Some(this), |pid| Some(processes.remove(pid)?.0)).for_each(drop);
    // Names such as `clang-19` and `ld.gold` count too.
    let is_compiler = |name: &&str| {
        let plain = name.trim_end_matches(|c: char| c.is_ascii_digit());
        COMPILERS.contains(name)
            || COMPILERS.contains(&plain.trim_end_matches('-'))
            || name.starts_with("ld.")
    };
    processes.into_values().map(|(_, name)| name).find(is_compiler)
}

/// Only the count is used: in a container, the drivers give ids that mean nothing here.
fn gpu_processes(amd_processes: &Path) -> usize {
    let query = ["--query-compute-apps=pid", "--format=csv,noheader"];
    let nvidia = process::read(Command::new("nvidia-smi").args(query)).unwrap_or_default();
    let nvidia: BTreeSet<u32> = nvidia.lines().filter_map(|line| line.trim().parse().ok()).collect();
    nvidia.len() + amd_processes.read_dir().map_or(0, Iterator::count)
}

#[cfg(test)]
mod tests {
    use super::compiler;

    #[test]
    fn only_live_compilers_that_are_not_our_ancestors_count() {
        let idle = "  1 0 Ss init\n 10 1 S cargo\n 11 10 R+ xtask\n 12 1 Z rustc\n 13 1 S ldap\n";
        assert_eq!(compiler(idle, 11), None);
        assert_eq!(compiler(idle, 13), Some("cargo"));
        for name in ["clang-19", "cc1", "ld.gold"] {
            assert_eq!(compiler(&format!("{idle}20 1 R /usr/bin/{name}\n"), 11), Some(name));
        }
    }
}
