//! What an AMD processor can do, as the features that providers ask about.

use celer_core::Abilities;
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::WARP_SIZE;

/// WMMA or MFMA for bf16, as mma.cuh has them.
pub(crate) const MATRIX_CORES: &str = "matrix-cores";
/// The side of the matrices that one instruction multiplies.
pub(crate) const MMA_DIM: usize = 16;
/// So few compute units that large tiles would leave some idle.
pub(crate) const LOW_CU: &str = "low-cu";
/// The integrated GPUs of the Strix family.
pub(crate) const STRIX: &str = "strix";
const WAVE_64: &str = "wave64";

/// What the names of the processors with each feature start with.
const WITH_MATRIX_CORES: &[&str] = &["gfx11", "gfx120", "gfx90a", "gfx942", "gfx950"];
const OF_STRIX: &[&str] = &["gfx1150", "gfx1151", "gfx1152"];

const MAX_LOW_COMPUTE_UNITS: usize = 8;

/// The fewest threads that can share an output column of the wide-load kernel. The only other choice is a wave.
pub(crate) const MIN_COLUMN_THREADS: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// Such as `gfx1151`.
    pub(crate) processor: String,
    pub(crate) wave_size: usize,
    pub(crate) compute_units: usize,
}

impl Target {
    /// `multiprocessors` is HIP's count, which on RDNA is of pairs of compute units.
    pub(crate) fn new(id: &str, multiprocessors: usize) -> Self {
        let processor = without_features(id).into();
        if id.starts_with("gfx9") {
            Self { processor, wave_size: 64, compute_units: multiprocessors }
        } else {
            Self { processor, wave_size: 32, compute_units: 2 * multiprocessors }
        }
    }

    pub(crate) fn features(&self, settings: &RocmSettings) -> Vec<&'static str> {
        let is_true_wave_size = settings.wave.is_none_or(|forced| forced == self.wave_size);
        if !is_true_wave_size {
            tracing::warn!(
                "[ROCm] MLX_ROCM_FORCE_WARP_SIZE is not this GPU's {}, so its matrix cores go unused",
                self.wave_size
            );
        }
        // A sum within one warp is right on any hardware.
        let wave_size = if is_true_wave_size { self.wave_size } else { WARP_SIZE };
        warn_if_ignored("MLX_ROCM_GATHER_QMV_THREADS_PER_COL", settings.gather_lanes, wave_size);
        warn_if_ignored("MLX_ROCM_QMV_THREADS_PER_COL", settings.qmv_lanes, wave_size);

        let mut features = Vec::new();
        if wave_size == 64 {
            features.push(WAVE_64);
        }
        if is_true_wave_size && self.is_among(WITH_MATRIX_CORES) {
            features.push(MATRIX_CORES);
        }
        if settings.force_low_cu || self.compute_units <= MAX_LOW_COMPUTE_UNITS {
            features.push(LOW_CU);
        }
        if self.is_among(OF_STRIX) {
            features.push(STRIX);
        }
        features
    }

    fn is_among(&self, prefixes: &[&str]) -> bool {
        prefixes.iter().any(|prefix| self.processor.starts_with(prefix))
    }
}

/// The wavefront size that launches assume.
pub(crate) fn wave_size(abilities: &Abilities) -> usize {
    if abilities.has(WAVE_64) { 64 } else { 32 }
}

/// Whether this many threads can share an output column of the wide-load kernel.
pub(crate) fn can_share_column(threads: usize, wave_size: usize) -> bool {
    threads == MIN_COLUMN_THREADS || threads == wave_size
}

fn warn_if_ignored(variable: &str, column_threads: Option<usize>, wave_size: usize) {
    if column_threads.is_some_and(|threads| !can_share_column(threads, wave_size)) {
        tracing::warn!("[ROCm] {variable} is ignored: here it takes {MIN_COLUMN_THREADS} or {wave_size}");
    }
}

/// The processors that a target id stands for. A device only ever asks the cache for its own.
pub(crate) fn processors(id: &str) -> Vec<&str> {
    match without_features(id) {
        "gfx9-generic" => vec!["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"],
        "gfx9-4-generic" => vec!["gfx942", "gfx950"],
        "gfx10-1-generic" => vec!["gfx1010", "gfx1011", "gfx1012", "gfx1013"],
        "gfx10-3-generic" => {
            vec!["gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"]
        }
        "gfx11-generic" => vec!["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"],
        "gfx12-generic" => vec!["gfx1200", "gfx1201"],
        processor => vec![processor],
    }
}

fn without_features(id: &str) -> &str {
    id.split_once(':').map_or(id, |(processor, _)| processor)
}
