//! What can be checked of the CUDA backend with no NVIDIA card.

use anyhow::Result;
use celer_env_config::Settings;
use celer_env_config::cuda::CudaSettings;

use super::library;
use crate::outcome::Outcome;
use crate::runner::JobRunner;

/// Every kernel through NVIDIA's compiler.
pub(crate) fn nvrtc(runner: &JobRunner) -> Result<Outcome> {
    let folders = Settings::from_env().backend::<CudaSettings>().nvrtc_dirs.clone();
    let Some(nvrtc) = library::find("libnvrtc.so", folders) else {
        return Ok(Outcome::skipped("needs NVRTC: pip install nvidia-cuda-nvrtc, or set CELER_NVRTC_DIR"));
    };
    runner.run(runner.ignored_tests("every_kernel_compiles", &nvrtc)?)
}
