//! `cargo xtask`: every check and chore of the workspace.

mod ab;
mod checks;
mod dist;
mod manual;
mod msrv;
mod new_model;
mod process;
mod source;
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
    /// Write target/dist/*.tar.gz: the release binary, licences and shell completions
    Dist,
    /// Write and link a crate for a model family, with a parity test that waits for its reference logits
    NewModel {
        /// The family's `model_type`, such as glm4_moe
        name: String,
    },
}

fn run(task: Task) -> Result<()> {
    match task {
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
        Task::Dist => dist::run(&Workspace::load()?),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    if error.is::<ab::Busy>() { ExitCode::from(ab::Busy::STATUS) } else { ExitCode::FAILURE }
}
