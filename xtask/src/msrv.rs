//! `cargo xtask msrv`: type-checks the workspace with the oldest Rust that it supports.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process;
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder whose `bin` holds that version's cargo and rustc [default: ask rustup]
    #[arg(long, value_name = "DIR")]
    toolchain: Option<PathBuf>,
}

pub(crate) fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let version = workspace.packages.iter().find_map(|package| package.rust_version.as_deref());
    let version = version.context("no package states a `rust-version`")?;
    let toolchain = match &args.toolchain {
        Some(folder) => std::path::absolute(folder)?,
        None => from_rustup(version)?,
    };
    let rustc = toolchain.join("bin/rustc");
    let found = process::read(Command::new(&rustc).arg("--version"))?;
    ensure!(
        found.starts_with(&format!("rustc {version}")),
        "wanted Rust {version}, but found {}",
        found.trim()
    );

    let mut cargo = process::outside_xtask(toolchain.join("bin/cargo"));
    cargo.current_dir(&workspace.root).env("RUSTC", rustc);
    cargo.args(["check", "--workspace", "--all-targets", "--target-dir"]).arg(workspace.other_target());
    process::run(&mut cargo)?;
    println!("The workspace compiles with {}", found.trim());
    Ok(())
}

fn from_rustup(version: &str) -> Result<PathBuf> {
    let sysroot = process::read(Command::new("rustup").args(["run", version, "rustc", "--print=sysroot"]));
    let advice = || format!("run `rustup toolchain install {version}`, or name its folder with --toolchain");
    Ok(Path::new(sysroot.with_context(advice)?.trim()).into())
}
