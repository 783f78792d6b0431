//! `cargo xtask emulate`: runs celer on a GPU backend, with the CPU playing the GPU.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use celer_hip_stand_in::Card;

use crate::lavapipe::{self, Lavapipe};
use crate::process;
use crate::workspace::Workspace;

#[derive(clap::Subcommand)]
pub(crate) enum Emulator {
    /// The ROCm backend, on the stand-in HIP runtime
    Rocm {
        /// The GPU to play, which decides the wave's width and the matrix layout
        #[arg(long, default_value = "gfx1151")]
        #[arg(value_parser = ["gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx942"])]
        target: String,
        /// celer's arguments
        #[arg(last = true, required = true)]
        args: Vec<OsString>,
    },
    /// The Metal backend's kernels, through Vulkan on lavapipe
    Vulkan {
        /// celer's arguments
        #[arg(last = true, required = true)]
        args: Vec<OsString>,
    },
}

/// Gives celer's own exit status.
pub(crate) fn run(workspace: &Workspace, emulator: Emulator) -> Result<ExitCode> {
    process::run(&mut workspace.cargo(&["build", "--quiet", "--package", "cli"]))?;
    let mut celer = Command::new(workspace.target.join("debug/celer"));
    let (backend, args) = match emulator {
        Emulator::Rocm { target, args } => {
            // The backend's tests keep theirs here too, so each kernel is compiled once.
            celer.env(
                "CELER_HIP_DIR",
                Card::new(&target).install(&workspace.target.join("tmp/hip-stand-in"))?,
            );
            ("rocm", args)
        }
        Emulator::Vulkan { args } => {
            let lavapipe =
                Lavapipe::find(workspace).with_context(|| format!("this {}", lavapipe::MISSING))?;
            lavapipe.select(&mut celer)?;
            ("vulkan", args)
        }
    };
    let mut flags = args.iter().map(|arg| arg.to_string_lossy());
    let is_named = flags.any(|flag| flag == "--backend" || flag.starts_with("--backend="));
    let help = process::read(Command::new(celer.get_program()).arg(&args[0]).arg("--help"));
    celer.arg(&args[0]);
    if !is_named && help.is_ok_and(|help| help.contains("--backend")) {
        celer.args(["--backend", backend]);
    }
    hand_over(celer.args(&args[1..])).context("cannot start celer")
}

/// Becomes the command, so that signals reach it too.
#[cfg(unix)]
fn hand_over(command: &mut Command) -> std::io::Result<ExitCode> {
    Err(std::os::unix::process::CommandExt::exec(command))
}

#[cfg(not(unix))]
fn hand_over(command: &mut Command) -> std::io::Result<ExitCode> {
    Ok(ExitCode::from(command.status()?.code().map_or(1, |code| code as u8)))
}
