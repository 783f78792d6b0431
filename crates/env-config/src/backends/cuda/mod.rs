//! The settings of the CUDA backend.

mod nvrtc;
pub(super) mod variables;

use std::path::PathBuf;

pub use self::nvrtc::set_python_path;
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
    /// The most bytes of shared memory that a block may have, even if the GPU has more.
    pub shared_memory_limit: Option<usize>,
}

inventory::submit!(Registration::of::<CudaSettings>());

impl BackendSettings for CudaSettings {
    const NAME: &str = "cuda";
    const VARIABLES: &[Variable] = variables::VARIABLES;
    // The log's format has its own names for the settings that bear on speed.
    const BENCHMARK_VARIABLES: bool = false;

    fn resolve(values: &Values) -> Self {
        Self {
            nvrtc_dirs: nvrtc::search_path(values),
            portable: values.text(&variables::CELER_CUDA_ARCH) == Some("sm_80"),
            shared_memory_limit: match values.text(&variables::CELER_CUDA_SHARED_MEMORY) {
                Some("99K") => Some(99 << 10),
                _ => None,
            },
        }
    }

    fn benchmark_entries(&self) -> Vec<String> {
        let mut entries = Vec::new();
        if self.portable {
            entries.push("portable_kernels=true".into());
        }
        if let Some(bytes) = self.shared_memory_limit {
            entries.push(format!("shared_memory_limit={bytes}"));
        }
        entries
    }
}
