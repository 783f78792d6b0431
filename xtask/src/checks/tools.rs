//! The checks that another program performs. Each is skipped where its program is missing.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use celer_env_config::Settings;
use celer_env_config::cuda::CudaSettings;

use super::Outcome;
use crate::process;
use crate::source::Language;
use crate::workspace::Workspace;

pub(crate) fn rustfmt(workspace: &Workspace) -> Result<Outcome> {
    if !process::starts(&mut workspace.cargo(&["fmt"])) {
        return Ok(Outcome::Skipped("needs rustfmt: rustup component add rustfmt"));
    }
    run(&mut workspace.cargo(&["fmt", "--all", "--check"]))
}

pub(crate) fn clippy(workspace: &Workspace) -> Result<Outcome> {
    if !process::starts(&mut workspace.cargo(&["clippy"])) {
        return Ok(Outcome::Skipped("needs clippy: rustup component add clippy"));
    }
    run(&mut workspace.cargo(&["clippy", "--workspace", "--all-targets", "--keep-going", "--", "-Dwarnings"]))
}

/// It follows clippy, whose work on the dependencies it shares.
pub(crate) fn rustdoc(workspace: &Workspace) -> Result<Outcome> {
    run(workspace
        .cargo(&["doc", "--workspace", "--no-deps", "--keep-going"])
        .env("RUSTDOCFLAGS", "-Dwarnings"))
}

pub(crate) fn tests(workspace: &Workspace) -> Result<Outcome> {
    run(&mut workspace.cargo(&["test", "--workspace", "--no-fail-fast"]))
}

pub(crate) fn ruff(workspace: &Workspace) -> Result<Outcome> {
    python(workspace, "ruff", &["check"], "needs ruff: pip install ruff")
}

pub(crate) fn mypy(workspace: &Workspace) -> Result<Outcome> {
    python(workspace, "mypy", &[], "needs mypy: pip install mypy")
}

/// Plants a fault for ruff and for mypy, which the ordinary tests can't count on having.
pub(crate) fn python_checkers(workspace: &Workspace) -> Result<Outcome> {
    if !["ruff", "mypy"].iter().all(|tool| process::starts(&mut Command::new(tool))) {
        return Ok(Outcome::Skipped("needs ruff and mypy: pip install ruff mypy"));
    }
    ignored_test(workspace, "python_faults_are_found")
}

pub(crate) fn nvrtc(workspace: &Workspace) -> Result<Outcome> {
    if !has_library("libnvrtc.so", Settings::from_env().backend::<CudaSettings>().nvrtc_dirs.clone()) {
        return Ok(Outcome::Skipped("needs NVRTC: pip install nvidia-cuda-nvrtc, or set CELER_NVRTC_DIR"));
    }
    ignored_test(workspace, "every_kernel_compiles")
}

fn run(command: &mut Command) -> Result<Outcome> {
    process::run(command).map(|()| Outcome::Passed)
}

fn python(workspace: &Workspace, tool: &str, args: &[&str], missing: &'static str) -> Result<Outcome> {
    if !process::starts(&mut Command::new(tool)) {
        return Ok(Outcome::Skipped(missing));
    }
    let files = workspace.written_in(Language::Python).map(|source| &source.path);
    run(Command::new(tool).current_dir(&workspace.root).args(args).args(files))
}

/// Runs an integration test that is ignored because it needs a tool.
pub(super) fn ignored_test(workspace: &Workspace, name: &str) -> Result<Outcome> {
    // Naming one package would resolve other features than `tests` did, and compile it all again.
    run_ignored(workspace.cargo(&["test", "--workspace", "--test", "it"]), name)
}

/// Runs the ignored tests of a `cargo test` command whose names hold `name`.
pub(super) fn run_ignored(mut test: Command, name: &str) -> Result<Outcome> {
    let output = process::read(test.args(["--", "--ignored", "--format=pretty", "--color=never", name]))?;
    let ran: Vec<_> =
        output.lines().filter(|line| line.starts_with("test ") && line.contains(name)).collect();
    ensure!(!ran.is_empty(), "no ignored test is named {name}");
    eprintln!("{}", ran.join("\n"));
    Ok(Outcome::Passed)
}

/// Whether a library is in one of these folders, or where the loader looks.
pub(super) fn has_library(library: &str, folders: impl IntoIterator<Item = PathBuf>) -> bool {
    let holds_it = |folder: PathBuf| {
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().to_string_lossy().starts_with(library))
    };
    let loader_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut folders = folders.into_iter().chain(std::env::split_paths(&loader_path));
    folders.any(holds_it)
        || process::read(Command::new("/sbin/ldconfig").arg("-p")).is_ok_and(|cache| cache.contains(library))
}
