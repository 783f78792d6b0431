//! What can be checked of the ROCm backend with no AMD card.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use celer_env_config::Settings;
use celer_env_config::rocm::RocmSettings;

use super::{library, passes};
use crate::outcome::Outcome;
use crate::process;
use crate::runner::{Inputs, Job, JobRunner};

const NO_HIP: &str = "needs HIP: install ROCm or conda-forge's hip-runtime-amd, and set ROCM_PATH";
const NO_HEADERS: &str = "needs the headers of HIP and comgr: install ROCm, and set ROCM_PATH";
const NO_COMPILER: &str = "needs x86-64 Linux and a C++ compiler";

const TARGETS: [&str; 4] = ["gfx1100", "gfx1151", "gfx1201", "gfx942"];
/// RDNA 3, RDNA 4 and CDNA.
const FAMILIES: [&str; 3] = ["gfx1151", "gfx1201", "gfx942"];

/// The backend's signatures and constants against hip-sys.
pub(crate) fn hip_sys(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    // Nothing is linked, and hip-sys's build script asks only that the header exists.
    let prefix = workspace.target.join("tmp/hip-sys");
    fs::create_dir_all(prefix.join("include/hip"))?;
    fs::write(prefix.join("include/hip/hip_runtime_api.h"), "")?;
    let mut check = workspace.cargo(&["check", "--package", "celer-backend-rocm", "--features", "hip-sys"]);
    passes(check.env("HIP_PATH", prefix))
}

/// The backend's declarations, and the stand-in's, against AMD's headers.
pub(crate) fn headers(runner: &JobRunner) -> Result<Outcome> {
    let mut tools = Inputs::default();
    for (folder, header) in [("hip", "hiprtc.h"), ("amd_comgr", "amd_comgr.h")] {
        let mut folders = library_dirs().map(|libraries| libraries.with_file_name("include").join(folder));
        let Some(found) = folders.find(|folder| folder.join(header).is_file()) else {
            return Ok(Outcome::skipped(NO_HEADERS));
        };
        tools.installation(&found);
    }
    let Some(compiler) = stand_in_compiler() else { return Ok(Outcome::skipped(NO_COMPILER)) };
    tools.include(&compiler);
    runner.run(runner.ignored_tests("declarations_agree", &tools)?)
}

/// Every kernel and macro value through AMD's compiler for one target of each family, and AMD's runtime opened.
pub(crate) fn hiprtc(runner: &JobRunner) -> Result<Outcome> {
    let Some(hip) = find_hip() else { return Ok(Outcome::skipped(NO_HIP)) };
    let mut jobs = for_each_target(runner, &FAMILIES, "each_macro_value", &hip)?;
    jobs.extend(runner.ignored_tests("real_hip::the_runtime", &hip)?);
    runner.run(jobs)
}

pub(crate) fn every_variant(runner: &JobRunner) -> Result<Outcome> {
    let Some(hip) = find_hip() else { return Ok(Outcome::skipped(NO_HIP)) };
    runner.run(for_each_target(runner, &TARGETS, "every_variant", &hip)?)
}

/// Each has a process, because hipRTC compiles one program at a time.
fn for_each_target(runner: &JobRunner, targets: &[&str], test: &str, hip: &Inputs) -> Result<Vec<Job>> {
    let mut jobs = Vec::new();
    for target in targets {
        jobs.extend(runner.ignored_tests(&format!("real_hip::{target}::{test}"), hip)?);
    }
    Ok(jobs)
}

/// The backend and the command, on the stand-in runtime.
pub(crate) fn stand_in(runner: &JobRunner) -> Result<Outcome> {
    let Some(compiler) = stand_in_compiler() else { return Ok(Outcome::skipped(NO_COMPILER)) };
    runner.run(runner.ignored_tests("stand_in::", &compiler)?)
}

/// The quick conformance suite and every oracle case, on each matrix layout.
pub(crate) fn every_case(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if stand_in_compiler().is_none() {
        return Ok(Outcome::skipped(NO_COMPILER));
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

/// The compiler and the runtime, which some distributions package apart.
fn find_hip() -> Option<Inputs> {
    let mut hip = library::find("libhiprtc.so", library_dirs())?;
    hip.include(&library::find("libamdhip64.so", library_dirs())?);
    Some(hip)
}

/// The C++ compiler, on a machine where the stand-in can run.
fn stand_in_compiler() -> Option<Inputs> {
    if !cfg!(all(target_os = "linux", target_arch = "x86_64")) || !process::starts(&mut Command::new("c++")) {
        return None;
    }
    let mut compiler = Inputs::default();
    compiler.version(&mut Command::new("c++"));
    Some(compiler)
}
