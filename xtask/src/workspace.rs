//! The workspace as the checks see it: its packages, each with a role, and its text files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::process;
use crate::source::{Language, Source};

pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    pub(crate) target: PathBuf,
    pub(crate) packages: Vec<Package>,
    /// The path of every file, from the root.
    pub(crate) files: Vec<String>,
    /// Those that hold code, settings or docs.
    pub(crate) sources: Vec<Source>,
}

/// The part of `cargo metadata`'s answer that is used.
#[derive(Deserialize)]
struct Metadata {
    workspace_root: PathBuf,
    target_directory: PathBuf,
    packages: Vec<Package>,
}

#[derive(Deserialize)]
pub(crate) struct Package {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) rust_version: Option<String>,
    pub(crate) dependencies: Vec<Dependency>,
    pub(crate) manifest_path: PathBuf,
    /// From the workspace's root, such as `crates/core`.
    #[serde(skip)]
    pub(crate) folder: String,
}

#[derive(Deserialize)]
pub(crate) struct Dependency {
    pub(crate) name: String,
    pub(crate) optional: bool,
    pub(crate) uses_default_features: bool,
    pub(crate) features: Vec<String>,
    kind: Option<String>,
}

/// A package's place in the design, which follows from its folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    EnvConfig,
    HostMemory,
    Core,
    GgufFile,
    Gguf,
    Checkpoint,
    Hub,
    Layers,
    Model,
    GpuRuntime,
    GpuKernels,
    Backend,
    Conformance,
    Engine,
    Allowance,
    Tokenizer,
    Template,
    Tools,
    Chat,
    Image,
    Front,
    Server,
    Cli,
    Python,
    Xtask,
    Fuzz,
    /// A test tool, which never ships.
    StandIn,
    /// What the tests of several crates share. It never ships.
    Fixtures,
    /// Any other crate, such as one that adds an op and its kernels.
    Extension,
}

impl Role {
    /// The role of the package that holds a file or folder.
    pub(crate) fn of(path: &str) -> Self {
        match path.split('/').collect::<Vec<_>>()[..] {
            ["crates", "env-config", ..] => Self::EnvConfig,
            ["crates", "host-memory", ..] => Self::HostMemory,
            ["crates", "core", ..] => Self::Core,
            ["crates", "gguf-file", ..] => Self::GgufFile,
            ["crates", "gguf", ..] => Self::Gguf,
            ["crates", "checkpoint", ..] => Self::Checkpoint,
            ["crates", "hub", ..] => Self::Hub,
            ["crates", "models", "layers", ..] => Self::Layers,
            ["crates", "models", ..] => Self::Model,
            ["crates", "gpu-runtime", ..] => Self::GpuRuntime,
            ["crates", "gpu-kernels", ..] => Self::GpuKernels,
            ["crates", name, ..] if name.starts_with("backend-") => Self::Backend,
            ["crates", "conformance", ..] => Self::Conformance,
            ["crates", "engine", ..] => Self::Engine,
            ["crates", "allowance", ..] => Self::Allowance,
            ["crates", "tokenizer", ..] => Self::Tokenizer,
            ["crates", "template", ..] => Self::Template,
            ["crates", "tools", ..] => Self::Tools,
            ["crates", "gguf-fixtures" | "text-fixtures", ..] => Self::Fixtures,
            ["crates", "chat", ..] => Self::Chat,
            ["crates", "image", ..] => Self::Image,
            ["crates", "celer", ..] => Self::Front,
            ["crates", "server", ..] => Self::Server,
            ["crates", "cli", ..] => Self::Cli,
            ["crates", "python", ..] => Self::Python,
            ["crates", "hip-stand-in", ..] => Self::StandIn,
            ["fuzz", ..] => Self::Fuzz,
            ["xtask", ..] => Self::Xtask,
            _ => Self::Extension,
        }
    }
}

impl Package {
    pub(crate) fn role(&self) -> Role {
        Role::of(&self.folder)
    }

    pub(crate) fn manifest(&self) -> String {
        format!("{}/Cargo.toml", self.folder)
    }

    /// The last part of the folder.
    pub(crate) fn short_name(&self) -> &str {
        self.folder.rsplit_once('/').map_or(&self.folder, |(_, name)| name)
    }

    /// The dependencies that are not only for tests.
    pub(crate) fn product_dependencies(&self) -> impl Iterator<Item = &Dependency> {
        self.dependencies.iter().filter(|dependency| dependency.kind.as_deref() != Some("dev"))
    }

    pub(crate) fn holds(&self, source: &Source) -> bool {
        Path::new(&source.path).starts_with(&self.folder)
    }
}

impl Workspace {
    /// Reads the workspace that holds the current folder.
    pub(crate) fn load() -> Result<Self> {
        let json = process::read(process::cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
        let Metadata { workspace_root: root, target_directory: target, mut packages } =
            serde_json::from_str(&json).context("cannot read cargo's metadata")?;
        for package in &mut packages {
            package.folder = relative(&root, &package.manifest_path).trim_end_matches("/Cargo.toml").into();
        }
        let mut workspace =
            Self { root: root.clone(), target, packages, files: Vec::new(), sources: Vec::new() };
        workspace.read_folder(&root)?;
        workspace.files.sort();
        workspace.sources.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(workspace)
    }

    /// Walks the tree and not git's index, so that an unpacked archive can be verified too.
    fn read_folder(&mut self, folder: &Path) -> Result<()> {
        for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
            let entry = entry?;
            let path = entry.path();
            let kind = entry.file_type()?;
            let name = relative(&self.root, &path);
            if kind.is_dir() {
                if !self.is_foreign(&path) {
                    self.read_folder(&path)?;
                }
                continue;
            }
            self.files.push(name.clone());
            if kind.is_file()
                && let Some(language) = Language::of(&name)
            {
                let text = read_text(&path).with_context(|| format!("cannot read {name}"))?;
                self.sources.push(Source::new(name, language, &text)?);
            }
        }
        Ok(())
    }

    /// Build output, a cache, a Python environment or a hidden folder.
    fn is_foreign(&self, folder: &Path) -> bool {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        folder == self.target
            || name == "target"
            || (name.starts_with('.') && name != ".ci")
            || ["CACHEDIR.TAG", "pyvenv.cfg"].iter().any(|marker| folder.join(marker).exists())
    }

    pub(crate) fn source(&self, path: &str) -> Option<&Source> {
        self.sources.iter().find(|source| source.path == path)
    }

    pub(crate) fn written_in(&self, language: Language) -> impl Iterator<Item = &Source> {
        self.sources.iter().filter(move |source| source.language == language)
    }

    pub(crate) fn with_role(&self, role: Role) -> impl Iterator<Item = &Package> {
        self.packages.iter().filter(move |package| package.role() == role)
    }

    /// Builds the `celer` binary in release mode, and says where it is.
    pub(crate) fn build_release(&self) -> Result<PathBuf> {
        process::run(&mut self.cargo(&["build", "--release", "--package", "cli"]))?;
        Ok(self.target.join("release/celer"))
    }

    /// A cargo command that runs at the root.
    pub(crate) fn cargo(&self, args: &[&str]) -> Command {
        let mut command = process::cargo();
        command.current_dir(&self.root).args(args);
        command
    }

    /// Where the checks that may use another compiler build, so that they share their build scripts and macros.
    pub(crate) fn other_target(&self) -> PathBuf {
        self.target.join("other-rust")
    }
}

/// A file's text, without its byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path)?;
    let (text, is_malformed) = encoding_rs::UTF_8.decode_with_bom_removal(&bytes);
    ensure!(!is_malformed, "it is not valid UTF-8");
    Ok(text.into_owned())
}

fn relative(root: &Path, path: &Path) -> String {
    path.strip_prefix(root).unwrap_or(path).to_string_lossy().replace('\\', "/")
}
