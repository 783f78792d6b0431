//! `cargo xtask dist`: packs the release binary with its licences and shell completions.

mod licences;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process;
use crate::workspace::{Role, Workspace};

const MAX_BYTES: u64 = 25_000_000;
/// Each shell, with the name under which it looks for completions.
const COMPLETIONS: [(&str, &str); 3] = [("bash", "celer.bash"), ("zsh", "_celer"), ("fish", "celer.fish")];

/// Writes the archive, and says where it is.
pub(crate) fn pack(workspace: &Workspace) -> Result<PathBuf> {
    let cli = workspace.with_role(Role::Cli).next().context("the workspace has no crates/cli")?;
    let celer = workspace.build_release()?;
    let about = process::read(&mut workspace.cargo(&["--version", "--verbose"]))?;
    let host = about.lines().find_map(|line| line.strip_prefix("host: ")).context("cargo names no host")?;
    let name = format!("celer-{}-{host}", cli.version);

    // Staged beside its destination and then renamed, so that a failure leaves no half of an archive.
    let dist = workspace.target.join("dist");
    fs::create_dir_all(&dist)?;
    let stage = tempfile::tempdir_in(&dist)?;
    let folder = stage.path().join(&name);
    fs::create_dir_all(folder.join("completions"))?;
    fs::copy(&celer, folder.join("celer")).with_context(|| format!("cannot copy {}", celer.display()))?;
    fs::copy(workspace.root.join("LICENSE"), folder.join("LICENSE")).context("cannot copy LICENSE")?;
    fs::write(folder.join("THIRD-PARTY-LICENSES"), licences::of_dependencies(workspace, &cli.name, host)?)?;
    for (shell, file) in COMPLETIONS {
        let script = process::read(Command::new(&celer).args(["completions", shell]))?;
        fs::write(folder.join("completions").join(file), script)?;
    }

    let archive = format!("{name}.tar.gz");
    process::run(Command::new("tar").current_dir(&stage).args(["-czf", &archive, &name]))?;
    let bytes = fs::metadata(stage.path().join(&archive))?.len();
    ensure!(bytes < MAX_BYTES, "the archive would be {bytes} bytes, and must stay under {MAX_BYTES}");
    fs::rename(stage.path().join(&archive), dist.join(&archive))?;
    println!("{} ({:.1} MB)", dist.join(&archive).display(), bytes as f64 / 1e6);
    Ok(dist.join(archive))
}
