//! A small workspace in the shape of celer's that passes every check.
//!
//! Its families are made up. `verify` takes a test that names a real model's file to read it, and would run that test
//! again after each change to the model.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use celer_env_config::VARIABLES;
use tempfile::TempDir;

pub(crate) const MANUAL: &str = "docs/environment-variables.md";
const MARKERS: &str =
    "<!-- Begin generated: edit crates/env-config, then run `cargo xtask verify-env --write`. -->
<!-- End generated. -->\n";
const ROOT_MANIFEST: &str = r#"
[workspace]
resolver = "3"
members = [MEMBERS]
[workspace.package]
version = "0.1.0"
edition = "2024"
rust-version = "1.94"
license = "Apache-2.0"
[workspace.lints.rust]
[workspace.dependencies]
celer-backend-cpu = { path = "crates/backend-cpu" }
celer-core = { path = "crates/core" }
celer-finch = { path = "crates/models/finch" }
celer-raven2 = { path = "crates/models/raven2" }
"#;
const MANIFEST: &str = r#"
[package]
name = "NAME"
version.workspace = true
edition.workspace = true
rust-version.workspace = true
license.workspace = true
[lints]
workspace = true
[dependencies]
"#;

pub(crate) struct Fixture(TempDir);

/// How a run ended, and all that it printed.
pub(crate) struct Run {
    pub(crate) status: Option<i32>,
    pub(crate) output: String,
}

impl Fixture {
    pub(crate) fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Only these crates, each with an empty library.
    pub(crate) fn with_crates(folders: &[&str]) -> Self {
        let fixture = Self::empty();
        let members: String = folders.iter().map(|folder| format!("\"crates/{folder}\",")).collect();
        fixture.write("Cargo.toml", &ROOT_MANIFEST.replace("MEMBERS", &members));
        for folder in folders {
            let name =
                format!("celer-{}", folder.trim_start_matches("models/")).replace("celer-celer", "celer");
            fixture.write(&format!("crates/{folder}/Cargo.toml"), &MANIFEST.replace("NAME", &name));
            fixture.write(&format!("crates/{folder}/src/lib.rs"), "//! A crate.\n");
        }
        fixture
    }

    pub(crate) fn new() -> Self {
        let fixture = Self::with_crates(&[
            "core",
            "checkpoint",
            "backend-cpu",
            "models/finch",
            "models/raven2",
            "celer",
        ]);
        for plugin in ["celer-backend-cpu", "celer-finch", "celer-raven2"] {
            fixture.append("crates/celer/Cargo.toml", &format!("{plugin}.workspace = true\n"));
            fixture.append("crates/celer/src/lib.rs", &format!("use {} as _;\n", plugin.replace('-', "_")));
        }
        let fields = VARIABLES.iter().filter_map(|variable| variable.field());
        let reads: String = fields.map(|field| format!("    apply(settings.{field});\n")).collect();
        fixture
            .write("crates/core/src/apply.rs", &format!("//! Reads each setting.\nfn all() {{\n{reads}}}\n"));
        fixture.write(MANUAL, &format!("# Variables\n\n{MARKERS}"));
        // The generated tables link to it.
        fixture.write("docs/commands.md", "## serve\n");
        fixture.xtask(&["verify-env", "--write"]).succeeds();
        fixture
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_default()
    }

    pub(crate) fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    /// Writes a shell script that can be run. Another process writes it, since a file that this one had open
    /// could not be run while a child that another test is starting held a copy of the descriptor.
    #[cfg(unix)]
    pub(crate) fn script(&self, path: &str, body: &str) {
        let write = r#"mkdir -p "${1%/*}" && printf '#!/bin/sh\n%s\n' "$2" > "$1" && chmod +x "$1""#;
        Run::of(Command::new("sh").args(["-c", write, "sh"]).arg(self.path(path)).arg(body)).succeeds();
    }

    pub(crate) fn append(&self, path: &str, text: &str) {
        self.write(path, &(self.read(path) + text));
    }

    pub(crate) fn replace(&self, path: &str, old: &str, new: &str) {
        let text = self.read(path);
        assert!(text.contains(old), "{path} lacks {old}");
        self.write(path, &text.replace(old, new));
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.current_dir(self.0.path()).env("CARGO_TARGET_DIR", self.path("target")).args(args);
        command
    }

    pub(crate) fn xtask(&self, args: &[&str]) -> Run {
        Run::of(&mut self.command(args))
    }

    pub(crate) fn check(&self, name: &str) -> Run {
        self.xtask(&["verify", "--no-skip", "--only", name])
    }

    /// Runs a check with text added to a file, and puts the file back.
    pub(crate) fn check_with(&self, name: &str, path: &str, text: &str) -> Run {
        let before = self.read(path);
        self.append(path, text);
        let run = self.check(name);
        self.write(path, &before);
        run
    }
}

impl Run {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        Self { status: output.status.code(), output: text }
    }

    #[track_caller]
    pub(crate) fn succeeds(&self) -> &Self {
        assert_eq!(self.status, Some(0), "{}", self.output);
        self
    }

    #[track_caller]
    pub(crate) fn fails(&self, message: &str) -> &Self {
        assert_eq!(self.status, Some(1), "{}", self.output);
        self.says(message)
    }

    #[track_caller]
    pub(crate) fn says(&self, message: &str) -> &Self {
        assert!(self.output.contains(message), "no {message:?} in:\n{}", self.output);
        self
    }
}
