//! `cargo xtask dist`: packs the release binary with its licences and shell completions, and builds the Python wheel.

mod licences;
mod wheel;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process;
use crate::workspace::{Package, Role, Workspace};

const MAX_BYTES: u64 = 25_000_000;
const THIRD_PARTY_LICENCES: &str = "THIRD-PARTY-LICENSES";
/// Each shell, with the name under which it looks for completions.
const COMPLETIONS: [(&str, &str); 3] = [("bash", "celer.bash"), ("zsh", "_celer"), ("fish", "celer.fish")];

/// The files that were written.
pub(crate) struct Release {
    pub(crate) archive: PathBuf,
    /// There is none on a machine that has no Python.
    pub(crate) wheel: Option<PathBuf>,
}

pub(crate) fn pack(workspace: &Workspace) -> Result<Release> {
    let cli = workspace.with_role(Role::Cli).next().context("the workspace has no crates/cli")?;
    let python = workspace.with_role(Role::Python).next();
    // With the module selected too, cargo resolves features as it will for the wheel, and so compiles each crate once.
    let mut build = workspace.cargo(&["build", "--release", "--bin", "celer", "--package", &cli.name]);
    process::run(build.args(python.iter().flat_map(|python| ["--package", &python.name])))?;

    let about = process::read(&mut workspace.cargo(&["--version", "--verbose"]))?;
    let host = about.lines().find_map(|line| line.strip_prefix("host: ")).context("cargo names no host")?;
    let packer = Packer { workspace, host, dist: workspace.target.join("dist") };
    fs::create_dir_all(&packer.dist)?;
    Ok(Release {
        archive: packer.archive(cli)?,
        wheel: python.map_or(Ok(None), |python| packer.wheel(python))?,
    })
}

/// It stages each file beside its destination and then renames it, so that a failure leaves no half of one.
struct Packer<'a> {
    workspace: &'a Workspace,
    host: &'a str,
    dist: PathBuf,
}

impl Packer<'_> {
    fn archive(&self, cli: &Package) -> Result<PathBuf> {
        let Self { workspace, host, dist } = self;
        let celer = workspace.target.join("release/celer");
        let name = format!("celer-{}-{host}", cli.version);
        let stage = tempfile::tempdir_in(dist)?;
        let folder = stage.path().join(&name);
        fs::create_dir_all(folder.join("completions"))?;
        fs::copy(&celer, folder.join("celer")).with_context(|| format!("cannot copy {}", celer.display()))?;
        fs::copy(workspace.root.join("LICENSE"), folder.join("LICENSE")).context("cannot copy LICENSE")?;
        fs::write(folder.join(THIRD_PARTY_LICENCES), self.licences(cli)?)?;
        for (shell, file) in COMPLETIONS {
            let script = process::read(Command::new(&celer).args(["completions", shell]))?;
            fs::write(folder.join("completions").join(file), script)?;
        }

        let archive = format!("{name}.tar.gz");
        process::run(Command::new("tar").current_dir(&stage).args(["-czf", &archive, &name]))?;
        self.publish(&stage.path().join(archive))
    }

    fn wheel(&self, python: &Package) -> Result<Option<PathBuf>> {
        let stage = tempfile::tempdir_in(&self.dist)?;
        let Some(wheel) = wheel::build(self.workspace, &self.licences(python)?, stage.path())? else {
            println!("skipped the wheel, which needs maturin, or a Python with `venv` to install that with");
            return Ok(None);
        };
        self.publish(&wheel).map(Some)
    }

    fn licences(&self, package: &Package) -> Result<String> {
        licences::of_dependencies(self.workspace, &package.name, self.host)
    }

    fn publish(&self, staged: &Path) -> Result<PathBuf> {
        let path = self.dist.join(staged.file_name().unwrap_or_default());
        let bytes = fs::metadata(staged)?.len();
        ensure!(
            bytes < MAX_BYTES,
            "{} would be {bytes} bytes, and must stay under {MAX_BYTES}",
            path.display()
        );
        fs::rename(staged, &path)?;
        println!("{} ({:.1} MB)", path.display(), bytes as f64 / 1e6);
        Ok(path)
    }
}
