//! `cargo xtask try-release`: installs, embeds and unpacks celer as a stranger would, by the manual's own text.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

use crate::workspace::Workspace;
use crate::{dist, process};

/// A stranger has no GPU toolkit and none of our settings.
const UNSET: [&str; 6] =
    ["ROCM_PATH", "HIP_PATH", "CUDA_HOME", "CUDA_PATH", "RUSTFLAGS", "CARGO_BUILD_TARGET"];
/// What every example asks.
const QUESTION: &str = "Why is the sky blue?";
const TINY_LLAMA: &str = "testdata/oracle/tiny/llama";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(default_values = ["install", "library", "archive", "wheel"])]
    steps: Vec<Step>,
    /// Work in this folder, outside the checkout, and keep its builds. A registry mirror's settings go in its
    /// cargo/config.toml [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Step {
    /// `cargo install --git` of the last commit gives a binary with every backend
    Install,
    /// The manual's program, with a model of its own, builds against the last commit and generates
    Library,
    /// The archive that `dist` writes runs the README's first example
    Archive,
    /// The wheel that `dist` writes, in a new virtual environment, runs that example, the manual's and its own tests
    Wheel,
}

struct Stranger<'a> {
    workspace: &'a Workspace,
    folder: PathBuf,
    url: String,
}

pub(crate) fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let folder = std::path::absolute(args.keep.as_deref().unwrap_or(temporary.path()))?;
    // Cargo would find the checkout's own config from there.
    ensure!(!folder.starts_with(&workspace.root), "{} is in the checkout; name another", folder.display());
    fs::create_dir_all(&folder)?;
    let stranger = Stranger { workspace, folder, url: format!("file://{}", workspace.root.display()) };
    for step in &args.steps {
        match step {
            Step::Install => stranger.install(),
            Step::Library => stranger.library(),
            Step::Archive => stranger.archive(),
            Step::Wheel => stranger.wheel(),
        }
        .with_context(|| format!("{step:?} failed"))?;
        println!("{step:?} passed");
    }
    Ok(())
}

impl Stranger<'_> {
    fn install(&self) -> Result<()> {
        process::run(&mut self.cargo(&["install", "--locked", "--git", &self.url, "cli"]))?;
        let mut doctor = Command::new(self.folder.join("cargo/bin/celer"));
        let report = show(doctor.args(["doctor", "--quick", "--filter=rms_norm"]))?;
        let listed: Vec<_> = report.lines().filter_map(|line| line.split_whitespace().next()).collect();
        let through_wgpu = if cfg!(target_os = "macos") { "metal" } else { "vulkan" };
        for backend in ["cuda", "rocm", through_wgpu, "cpu"] {
            ensure!(listed.contains(&backend), "the binary has no {backend} backend");
        }
        Ok(())
    }

    fn library(&self) -> Result<()> {
        let project = self.fresh("program")?;
        process::run(self.cargo(&["init", "--vcs=none"]).current_dir(&project))?;
        let manifest = fs::read_to_string(project.join("Cargo.toml"))?.replace("[dependencies]\n", "")
            + &self.block("docs/library.md", "toml", "[dependencies]")?.replace("URL", &self.url);
        fs::write(project.join("Cargo.toml"), manifest)?;
        let main = format!("mod my_llama;\n{}", self.block("docs/library.md", "rust", "fn main")?);
        fs::write(project.join("src/main.rs"), main)?;
        fs::write(
            project.join("src/my_llama.rs"),
            self.block("docs/adding-a-model.md", "rust", "my_llama")?,
        )?;
        process::run(self.cargo(&["build"]).current_dir(&project))?;

        let llama = self.workspace.root.join(TINY_LLAMA);
        let renamed = self.fresh("my_llama")?;
        for file in llama.read_dir()? {
            let file = file?;
            fs::copy(file.path(), renamed.join(file.file_name()))?;
        }
        let mut config: serde_json::Value = serde_json::from_slice(&fs::read(llama.join("config.json"))?)?;
        config["model_type"] = "my_llama".into();
        fs::write(renamed.join("config.json"), config.to_string())?;

        let program = || Command::new(self.folder.join("target/debug/program"));
        let built_in = process::read(program().arg(&llama))?;
        let own = process::read(program().arg(&renamed))?;
        ensure!(!own.is_empty() && own == built_in, "its own Llama wrote {own:?}, and ours {built_in:?}");
        answers(&mut program())
    }

    fn archive(&self) -> Result<()> {
        let archive = dist::pack(self.workspace)?.archive;
        let unpacked = self.fresh("unpacked")?;
        process::run(
            Command::new("tar").current_dir(&unpacked).arg("--strip-components=1").arg("-xzf").arg(archive),
        )?;
        self.first_example(&unpacked)
    }

    fn wheel(&self) -> Result<()> {
        let wheel = dist::pack(self.workspace)?.wheel.context("`dist` built no wheel")?;
        let environment = self.fresh("venv")?;
        process::run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
        let python = |args: &[&str]| {
            let mut python = Command::new(environment.join("bin/python"));
            python.current_dir(&environment).env_remove("PYTHONPATH").args(args);
            python
        };
        process::run(python(&["-m", "pip", "install", "--quiet"]).arg(wheel))?;
        self.first_example(&environment.join("bin"))?;
        answers(&mut python(&["-c", &self.block("docs/python.md", "python", "import celer")?]))?;
        process::run(&mut python(&["-m", "pip", "install", "--quiet", "mypy", "pytest"]))?;
        process::run(
            python(&["-B", "-m", "pytest", "--quiet"]).arg(self.workspace.root.join("crates/python/tests")),
        )
    }

    /// Runs the README's first question with the `celer` in this folder.
    fn first_example(&self, folder: &Path) -> Result<()> {
        let examples = self.block("README.md", "sh", QUESTION)?;
        let example = examples.lines().find(|line| line.contains(QUESTION)).unwrap_or_default();
        answers(Command::new("sh").current_dir(folder).args(["-c", &format!("./{example}")]))
    }

    /// The first block of a page that is in this language and holds these words.
    fn block(&self, page: &str, language: &str, words: &str) -> Result<String> {
        let events =
            Vec::from_iter(self.workspace.source(page).into_iter().flat_map(|page| Parser::new(&page.text)));
        let found = events.windows(2).find_map(|pair| match pair {
            [Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))), Event::Text(code)] => {
                (**info == *language && code.contains(words)).then(|| code.to_string())
            }
            _ => None,
        });
        found.with_context(|| format!("{page} has no {language} block with `{words}`"))
    }

    fn cargo(&self, args: &[&str]) -> Command {
        let mut cargo = process::cargo();
        cargo.current_dir(&self.folder).args(args);
        cargo
            .env("CARGO_HOME", self.folder.join("cargo"))
            .env("CARGO_TARGET_DIR", self.folder.join("target"));
        UNSET.iter().for_each(|name| _ = cargo.env_remove(name));
        cargo
    }

    /// An empty folder, in place of an earlier run's. The prefix keeps it from being anyone else's.
    fn fresh(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder.join("celer-try").join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }
}

fn show(command: &mut Command) -> Result<String> {
    process::read(command).inspect(|output| println!("{output}"))
}

fn answers(command: &mut Command) -> Result<()> {
    ensure!(show(command)?.contains("blue"), "the reply is not about the sky");
    Ok(())
}
