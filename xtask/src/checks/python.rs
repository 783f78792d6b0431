//! The Python module's tests, on the debug build.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::passes;
use crate::outcome::Outcome;
use crate::process;
use crate::runner::JobRunner;
use crate::workspace::Workspace;

const PACKAGE: &str = "crates/python/python/celer/";
const NEEDS: &str = "import sys, mypy, numpy, pytest; assert sys.version_info >= (3, 10)";

pub(crate) fn tests(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if process::read(Command::new("python3").args(["-c", NEEDS])).is_err() {
        return Ok(Outcome::skipped("needs Python 3.10 or later: pip install mypy numpy pytest"));
    }
    // With the examples, cargo resolves features as it does for the tests, and so reuses what they have compiled.
    process::run(&mut workspace.cargo(&["build", "--workspace", "--lib", "--examples"]))?;
    let mut pytest = Command::new("python3");
    pytest.current_dir(&workspace.root).env("PYTHONPATH", assemble(workspace)?);
    // Bytecode under `crates` would make the command's build script run again.
    passes(pytest.args(["-B", "-m", "pytest", "--quiet"]))
}

/// Puts the two halves of the module together as the wheel has them, and says which folder to import it from.
fn assemble(workspace: &Workspace) -> Result<PathBuf> {
    let site = workspace.target.join("python");
    let package = site.join("celer");
    if package.exists() {
        fs::remove_dir_all(&package)?;
    }
    fs::create_dir_all(&package)?;
    let names = workspace.files.iter().filter_map(|file| file.strip_prefix(PACKAGE));
    for name in names.filter(|name| !name.starts_with("__pycache__")) {
        fs::copy(workspace.root.join(PACKAGE).join(name), package.join(name))?;
    }
    let native = workspace.target.join(format!("debug/{DLL_PREFIX}celer_python{DLL_SUFFIX}"));
    fs::hard_link(&native, package.join("_native.abi3.so"))
        .with_context(|| format!("cannot link {}", native.display()))?;
    Ok(site)
}
