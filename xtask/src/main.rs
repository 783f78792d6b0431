//! `cargo xtask`: every check and chore of the workspace.

mod ab;
mod checks;
mod dist;
mod emulate;
mod lavapipe;
mod manual;
mod msrv;
mod new_model;
mod outcome;
mod process;
mod runner;
mod source;
mod try_release;
mod verify;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::workspace::Workspace;

/// Checks and chores of the celer workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check: the design's invariants, the docs, formatting, lints and tests
    Verify(verify::Args),
    /// Check the declared, documented and referenced environment variables against each other
    VerifyEnv {
        /// First rewrite the tables in docs/environment-variables.md from the declarations
        #[arg(long)]
        write: bool,
    },
    /// Check that the workspace compiles on the oldest Rust that it supports
    Msrv(msrv::Args),
    /// Measure a switch: bench under two settings, alternated, on an idle machine
    Ab(Box<ab::Args>),
    /// Run celer on a GPU backend with no GPU, passing on the environment and the exit status
    #[command(subcommand)]
    Emulate(emulate::Emulator),
    /// Write target/dist: an archive with the release binary, licences and shell completions, and the Python wheel
    Dist,
    /// Install from git, build a program on the library, unpack the archive and install the wheel, as a stranger would
    TryRelease(try_release::Args),
    /// Write and link a crate for a model family, with a parity test that waits for its reference logits
    NewModel {
        /// The family's `model_type`, such as glm4_moe
        name: String,
    },
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Emulate(emulator) => return emulate::run(&Workspace::load()?, emulator),
        Task::Verify(args) => verify::run(&Workspace::load()?, &args),
        Task::VerifyEnv { write } => {
            if write {
                manual::rewrite(&Workspace::load()?)?;
            }
            verify::run(&Workspace::load()?, &verify::Args::only(verify::ENV))
        }
        Task::Msrv(args) => msrv::run(&Workspace::load()?, &args),
        Task::Ab(args) => ab::run(&args),
        Task::NewModel { name } => new_model::run(&Workspace::load()?, &name),
        Task::Dist => dist::pack(&Workspace::load()?).map(drop),
        Task::TryRelease(args) => try_release::run(&Workspace::load()?, &args),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        if error.is::<ab::Busy>() { ExitCode::from(ab::Busy::STATUS) } else { ExitCode::FAILURE }
    })
}
