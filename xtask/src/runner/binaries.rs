//! Builds test binaries, so that each can be run, or left out, on its own.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process;
use crate::workspace::Workspace;

pub(crate) struct TestBinary {
    /// For people, such as `celer-core (lib)` or `celer-core (test it)`.
    pub(crate) name: String,
    pub(crate) package: String,
    pub(crate) path: PathBuf,
    /// The package's own programs, which its tests may start.
    pub(crate) programs: Vec<PathBuf>,
    /// The package's folder, where cargo would run it.
    pub(crate) folder: PathBuf,
}

/// The part of cargo's `compiler-artifact` message that is used. Only a program or a test binary has an executable.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    target: Target,
    profile: Profile,
    executable: PathBuf,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

#[derive(Deserialize)]
struct Profile {
    test: bool,
}

impl TestBinary {
    /// Builds what a `cargo test` command would run.
    pub(crate) fn build(workspace: &Workspace, cargo_test: &mut Command) -> Result<Vec<Self>> {
        cargo_test.args(["--no-run", "--message-format=json-render-diagnostics"]);
        let messages = process::read(cargo_test.stderr(Stdio::inherit()));
        // The messages are for programs. The compiler's errors have been shown already.
        let messages = messages.ok().context("the tests do not compile")?;
        let artifacts: Vec<Artifact> =
            messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();

        let mut binaries = Vec::new();
        for test in artifacts.iter().filter(|artifact| artifact.profile.test) {
            let package =
                workspace.packages.iter().find(|package| package.manifest_path == test.manifest_path);
            let package =
                package.with_context(|| format!("{} is in no package", test.executable.display()))?;
            let mut programs = Vec::new();
            for artifact in artifacts.iter().filter(|artifact| artifact.manifest_path == test.manifest_path) {
                if !artifact.profile.test {
                    programs.push(artifact.executable.clone());
                }
            }
            programs.sort();
            let target = match test.target.kind.concat().as_str() {
                "lib" => "lib".to_owned(),
                kind => format!("{kind} {}", test.target.name),
            };
            binaries.push(Self {
                name: format!("{} ({target})", package.name),
                package: package.name.clone(),
                path: test.executable.clone(),
                programs,
                folder: workspace.root.join(&package.folder),
            });
        }
        binaries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(binaries)
    }

    /// Runs it as cargo would.
    pub(crate) fn command(&self) -> Command {
        let mut command = process::outside_xtask(&self.path);
        command.current_dir(&self.folder).env("CARGO_MANIFEST_DIR", &self.folder);
        command
    }
}
