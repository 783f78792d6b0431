//! What can be checked of the ROCm backend with no AMD card.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use celer_env_config::Settings;

use super::Outcome;
use super::tools::{has_library, ignored_test};
use crate::process;
use crate::workspace::Workspace;

const NO_HIP: &str = "needs HIP: install ROCm or conda-forge's hip-runtime-amd, and set ROCM_PATH";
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

/// Every kernel through AMD's compiler for four targets, and AMD's runtime opened.
pub(crate) fn hiprtc(workspace: &Workspace) -> Result<Outcome> {
    if !has_hip() {
        return Ok(Outcome::Skipped(NO_HIP));
    }
    ignored_test(workspace, "real_hip::the_runtime")?;
    ignored_test(workspace, "real_hip::each_kernel")
}

pub(crate) fn every_variant(workspace: &Workspace) -> Result<Outcome> {
    if !has_hip() {
        return Ok(Outcome::Skipped(NO_HIP));
    }
    ignored_test(workspace, "real_hip::every_variant")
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

fn has_hip() -> bool {
    let folders = Settings::from_env().rocm.library_dirs;
    has_library("libhiprtc.so", folders.into_iter().chain([Path::new("/opt/rocm/lib").into()]))
}

fn can_emulate() -> bool {
    cfg!(all(target_os = "linux", target_arch = "x86_64")) && process::starts(&mut Command::new("c++"))
}
