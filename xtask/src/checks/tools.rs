//! The formatters and linters. Each is skipped where its program is missing.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{fuzz, passes};
use crate::outcome::Outcome;
use crate::process;
use crate::runner::{Inputs, JobRunner};
use crate::source::Language;
use crate::workspace::Workspace;

pub(super) const NO_CLIPPY: &str = "needs clippy: rustup component add clippy";
const NO_RUSTFMT: &str = "needs rustfmt: rustup component add rustfmt";
/// Pins the tools that come from PyPI.
const REQUIREMENTS: &str = ".ci/requirements.txt";
const CLANG_FORMATTED: [&str; 3] = [".cu", ".cuh", ".hip"];

pub(crate) fn rustfmt(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if !process::starts(&mut workspace.cargo(&["fmt"])) {
        return Ok(Outcome::skipped(NO_RUSTFMT));
    }
    passes(&mut workspace.cargo(&["fmt", "--all", "--check"]))
}

pub(crate) fn clippy(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if !process::starts(&mut workspace.cargo(&["clippy"])) {
        return Ok(Outcome::skipped(NO_CLIPPY));
    }
    let mut clippy = workspace.cargo(&["clippy", "--workspace", "--all-targets", "--keep-going"]);
    clippy.args(fuzz::entry_points_flag(workspace));
    passes(clippy.args(["--", "-Dwarnings"]))
}

/// It follows clippy, whose work on the dependencies it shares.
pub(crate) fn rustdoc(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    let mut doc = workspace.cargo(&["doc", "--workspace", "--no-deps", "--keep-going"]);
    passes(doc.env("RUSTDOCFLAGS", "-Dwarnings"))
}

pub(crate) fn clang_format(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    let is_kernel = |file: &&str| CLANG_FORMATTED.iter().any(|extension| file.ends_with(extension));
    let files = workspace.files.iter().map(String::as_str).filter(is_kernel).collect();
    run_pinned(workspace, "clang-format", &["--dry-run", "--Werror", "--ferror-limit=1"], files)
        .context("run `clang-format -i` on the files named above")
}

pub(crate) fn biome(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if !process::starts(&mut Command::new("biome")) {
        return Ok(Outcome::skipped("needs Biome: npm install --global @biomejs/biome"));
    }
    let files = workspace.files.iter().map(String::as_str).filter(|file| file.ends_with(".js")).collect();
    run_pinned(workspace, "biome", &["lint", "--error-on-warnings"], files)
}

pub(crate) fn ruff(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    run_pinned(workspace, "ruff", &["check"], python_files(workspace))
}

pub(crate) fn mypy(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    run_pinned(workspace, "mypy", &[], python_files(workspace))
}

/// Plants a fault for rustfmt and for clippy, which the ordinary tests can't count on having.
pub(crate) fn rust_checkers(runner: &JobRunner) -> Result<Outcome> {
    let mut tools = Inputs::default();
    for (tool, missing) in [("fmt", NO_RUSTFMT), ("clippy", NO_CLIPPY)] {
        if !process::starts(&mut runner.workspace.cargo(&[tool])) {
            return Ok(Outcome::skipped(missing));
        }
        tools.version(&mut runner.workspace.cargo(&[tool]));
    }
    runner.run(runner.ignored_tests("rust_faults_are_found", &tools)?)
}

/// Does the same for ruff, mypy and clang-format.
pub(crate) fn pypi_checkers(runner: &JobRunner) -> Result<Outcome> {
    let mut tools = Inputs::default();
    for tool in ["ruff", "mypy", "clang-format"] {
        if let Some(skipped) = skip_unless_pinned(runner.workspace, tool) {
            return Ok(skipped);
        }
        tools.version(&mut Command::new(tool));
    }
    runner.run(runner.ignored_tests("python_and_kernel_faults_are_found", &tools)?)
}

fn python_files(workspace: &Workspace) -> Vec<&str> {
    workspace.written_in(Language::Python).map(|source| source.path.as_str()).collect()
}

fn run_pinned(workspace: &Workspace, tool: &str, args: &[&str], files: Vec<&str>) -> Result<Outcome> {
    if let Some(skipped) = skip_unless_pinned(workspace, tool) {
        return Ok(skipped);
    }
    if files.is_empty() {
        return Ok(Outcome::Passed);
    }
    // The usual error would repeat the whole list of files.
    let status = Command::new(tool).current_dir(&workspace.root).args(args).args(files).status()?;
    ensure!(status.success(), "{tool} failed ({status})");
    Ok(Outcome::Passed)
}

/// Another version than the pinned one has other rules, and would fail on code that is right. So it counts as missing.
fn skip_unless_pinned(workspace: &Workspace, tool: &str) -> Option<Outcome> {
    let requirements = fs::read_to_string(workspace.root.join(REQUIREMENTS)).unwrap_or_default();
    let pinned = requirements.lines().find_map(|line| line.strip_prefix(tool)?.strip_prefix("=="));
    match (process::version(&mut Command::new(tool)), pinned) {
        (Some(_), None) => None,
        (Some(found), Some(pinned)) if found.split_whitespace().any(|word| word == pinned) => None,
        (_, Some(pinned)) => {
            Some(Outcome::Skipped(format!("needs {tool} {pinned}: pip install {tool}=={pinned}")))
        }
        (None, None) => Some(Outcome::Skipped(format!("needs {tool}: pip install {tool}"))),
    }
}
