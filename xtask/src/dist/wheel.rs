//! Builds the Python wheel with maturin.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::THIRD_PARTY_LICENCES;
use crate::process;
use crate::workspace::Workspace;

/// Writes the wheel into an empty folder, and says where it is. There is none if Python is missing.
pub(super) fn build(workspace: &Workspace, licences: &str, folder: &Path) -> Result<Option<PathBuf>> {
    let Some(maturin) = maturin(workspace)? else { return Ok(None) };
    // A wheel's licences must lie under pyproject.toml. This file is deleted as it is dropped.
    let notice = tempfile::TempPath::try_from_path(workspace.root.join(THIRD_PARTY_LICENCES))?;
    fs::write(&notice, licences)?;
    let mut build = process::outside_xtask(maturin);
    process::run(build.current_dir(&workspace.root).args(["build", "--release", "--out"]).arg(folder))?;
    Ok(Some(folder.read_dir()?.next().context("maturin wrote no wheel")??.path()))
}

/// The one on the path, or else one that is installed under `target`, as pip would install one to build with.
fn maturin(workspace: &Workspace) -> Result<Option<PathBuf>> {
    let environment = workspace.target.join("maturin");
    let own = environment.join("bin/maturin");
    let candidates = [PathBuf::from("maturin"), own.clone()];
    if let Some(found) = candidates.into_iter().find(|path| process::starts(&mut Command::new(path))) {
        return Ok(Some(found));
    }
    if process::read(Command::new("python3").args(["-m", "venv"]).arg(&environment)).is_err() {
        return Ok(None);
    }
    let project: toml::Table =
        workspace.source("pyproject.toml").context("no pyproject.toml")?.text.parse()?;
    let requirements: Vec<String> = project["build-system"]["requires"].clone().try_into()?;
    process::run(Command::new(environment.join("bin/pip")).args(["install", "--quiet"]).args(requirements))?;
    Ok(Some(own))
}
