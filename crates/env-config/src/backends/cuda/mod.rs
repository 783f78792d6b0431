//! The settings of the CUDA backend.

mod nvrtc;
pub(super) mod variables;

use std::path::PathBuf;

use crate::registry::{BackendSettings, Registration};
use crate::values::Values;
use crate::variable::Variable;

/// The settings of the CUDA backend.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaSettings {
    /// Folders to look for NVRTC in, best first.
    pub nvrtc_dirs: Vec<PathBuf>,
    /// Use only the kernels that sm_80 has.
    pub portable: bool,
}

inventory::submit!(Registration::of::<CudaSettings>());

impl BackendSettings for CudaSettings {
    const NAME: &str = "cuda";
    const VARIABLES: &[Variable] = variables::VARIABLES;
    // The log's format calls the one setting that bears on speed `portable_kernels`.
    const BENCHMARK_VARIABLES: bool = false;

    fn resolve(values: &Values) -> Self {
        Self {
            nvrtc_dirs: nvrtc::search_path(values),
            portable: values.text(&variables::CELER_CUDA_ARCH) == Some("sm_80"),
        }
    }

    fn benchmark_entries(&self) -> Vec<String> {
        if self.portable { vec!["portable_kernels=true".into()] } else { Vec::new() }
    }
}
