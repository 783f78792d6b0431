//! What can be checked of the ROCm backend with no AMD card.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use celer_env_config::Settings;
use celer_env_config::rocm::RocmSettings;

use super::tools::{has_library, ignored_test, run_ignored};
use super::{Outcome, side_by_side};
use crate::process;
use crate::workspace::Workspace;

const NO_HIP: &str = "needs HIP: install ROCm or conda-forge's hip-runtime-amd, and set ROCM_PATH";
const NO_HEADERS: &str = "needs the headers of HIP and comgr: install ROCm, and set ROCM_PATH";
const NO_COMPILER: &str = "needs x86-64 Linux and a C++ compiler";

/// The backend's signatures and constants against hip-sys.
pub(crate) fn hip_sys(workspace: &Workspace) -> Result<Outcome> {
    // Nothing is linked, and hip-sys's build script asks only that the header exists.
    let prefix = workspace.target.join("tmp/hip-sys");
    fs::create_dir_all(prefix.join("include/hip"))?;
    fs::write(prefix.join("include/hip/hip_runtime_api.h"), "")?;
    let mut check = workspace.cargo(&["check", "--package", "celer-backend-rocm", "--features", "hip-sys"]);
    process::run(check.env("HIP_PATH", prefix)).map(|()| Outcome::Passed)
}

/// The backend's declarations, and the stand-in's, against AMD's headers.
pub(crate) fn headers(workspace: &Workspace) -> Result<Outcome> {
    let has = |header| library_dirs().any(|folder| folder.with_file_name("include").join(header).is_file());
    if !["hip/hiprtc.h", "amd_comgr/amd_comgr.h"].into_iter().all(has) {
        return Ok(Outcome::Skipped(NO_HEADERS));
    }
    if !can_emulate() {
        return Ok(Outcome::Skipped(NO_COMPILER));
    }
    run_ignored(workspace.cargo(&["test", "--workspace", "--lib"]), "declarations_agree")
}

/// Every kernel and macro value through AMD's compiler for four targets, and AMD's runtime opened.
pub(crate) fn hiprtc(workspace: &Workspace) -> Result<Outcome> {
    match for_each_target(workspace, "each_macro_value")? {
        Outcome::Passed => ignored_test(workspace, "real_hip::the_runtime"),
        skipped => Ok(skipped),
    }
}

pub(crate) fn every_variant(workspace: &Workspace) -> Result<Outcome> {
    for_each_target(workspace, "every_variant")
}

/// Each has a process, because hipRTC compiles one program at a time.
fn for_each_target(workspace: &Workspace, test: &str) -> Result<Outcome> {
    if !has_library("libhiprtc.so", library_dirs()) {
        return Ok(Outcome::Skipped(NO_HIP));
    }
    side_by_side(["gfx1100", "gfx1151", "gfx1201", "gfx942"], |target| {
        ignored_test(workspace, &format!("real_hip::{target}::{test}"))
    })
}

pub(crate) fn stand_in(workspace: &Workspace) -> Result<Outcome> {
    if !can_emulate() {
        return Ok(Outcome::Skipped(NO_COMPILER));
    }
    ignored_test(workspace, "stand_in::")
}

/// The quick conformance suite and every oracle case, on each matrix layout.
pub(crate) fn every_case(workspace: &Workspace) -> Result<Outcome> {
    if !can_emulate() {
        return Ok(Outcome::Skipped(NO_COMPILER));
    }
    for target in ["gfx1151", "gfx1201", "gfx942"] {
        let mut emulate = workspace.cargo(&["xtask", "emulate", "rocm", "--target", target, "--"]);
        process::run(emulate.args(["doctor", "--quick", "--oracle", "testdata/oracle"]))?;
    }
    Ok(Outcome::Passed)
}

fn library_dirs() -> impl Iterator<Item = PathBuf> {
    let named = Settings::from_env().backend::<RocmSettings>().library_dirs.clone();
    named.into_iter().chain(["/opt/rocm/lib".into()])
}

fn can_emulate() -> bool {
    cfg!(all(target_os = "linux", target_arch = "x86_64")) && process::starts(&mut Command::new("c++"))
}
