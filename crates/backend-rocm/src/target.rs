//! What an AMD processor can do, as the features that providers ask about.

use celer_core::Abilities;
use celer_env_config::rocm::RocmSettings as Settings;

/// WMMA or MFMA for bf16, as matrix.cuh has them.
pub(crate) const MATRIX_CORES: &str = "matrix-cores";
/// So few compute units that large tiles would leave some idle.
pub(crate) const LOW_CU: &str = "low-cu";
/// The integrated GPUs of the Strix family.
pub(crate) const STRIX: &str = "strix";
const WAVE_64: &str = "wave64";

#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// Such as `gfx1151`.
    pub(crate) processor: String,
    pub(crate) wave: usize,
    pub(crate) compute_units: usize,
}

impl Target {
    /// `multiprocessors` is HIP's count, which on RDNA is of pairs of compute units.
    pub(crate) fn new(id: &str, multiprocessors: usize) -> Self {
        let (wave, each) = if id.starts_with("gfx9") { (64, 1) } else { (32, 2) };
        Self { processor: without_features(id).into(), wave, compute_units: each * multiprocessors }
    }

    pub(crate) fn features(&self, settings: &Settings) -> Vec<&'static str> {
        let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| self.processor.starts_with(prefix));
        let true_wave = settings.wave.is_none_or(|wave| wave == self.wave);
        if !true_wave {
            tracing::warn!(
                "[ROCm] MLX_ROCM_FORCE_WARP_SIZE is not this GPU's {}, so its matrix cores go unused",
                self.wave
            );
        }
        let wave = if true_wave { self.wave } else { 32 };
        let lanes = [("GATHER_QMV", settings.gather_lanes), ("QMV", settings.qmv_lanes)];
        for (kernel, _) in lanes.iter().filter(|(_, lanes)| lanes.is_some_and(|n| n != 16 && n != wave)) {
            tracing::warn!("[ROCm] MLX_ROCM_{kernel}_THREADS_PER_COL is ignored: here it takes 16 or {wave}");
        }
        let features = [
            (WAVE_64, wave == 64),
            (MATRIX_CORES, true_wave && is(&["gfx11", "gfx120", "gfx90a", "gfx942", "gfx950"])),
            (LOW_CU, settings.force_low_cu || self.compute_units <= 8),
            (STRIX, is(&["gfx1150", "gfx1151", "gfx1152"])),
        ];
        features.into_iter().filter_map(|(feature, has)| has.then_some(feature)).collect()
    }
}

/// The wavefront size that launches assume.
pub(crate) fn wave(abilities: &Abilities) -> usize {
    if abilities.has(WAVE_64) { 64 } else { 32 }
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
