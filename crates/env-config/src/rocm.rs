//! The settings of the ROCm backend.

use std::path::PathBuf;

use crate::declarations::rocm::*;
use crate::declarations::{CONDA_PREFIX, MLXCEL_FUSED_MOE, MLXCEL_FUSED_MOE_MAX_DFF, MLXCEL_FUSED_MOE_SGY};
use crate::environment::Environment;

/// Each field is one variable, whose row in the manual explains it. `None` leaves the choice to the backend.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rocm {
    /// Folders to look for HIP in, best first.
    pub library_dirs: Vec<PathBuf>,

    pub fused_moe: bool,
    pub fused_moe_groups: usize,
    pub fused_moe_width: usize,

    pub expert_batched: bool,
    pub gather_wide: bool,
    pub gather_lanes: Option<usize>,
    pub grouped_prefill: bool,
    pub grouped_prefill_items: usize,
    pub grouped_on_matrix_cores: bool,

    pub qmv_wide: bool,
    pub qmv_lanes: Option<usize>,
    pub qmv_columns: Option<usize>,
    pub qmv_tile: Option<usize>,
    pub force_low_cu: bool,

    pub dequant_gemm: bool,
    pub wmma_qmm: Option<bool>,
    pub wmma_qmm_rows: Option<usize>,
    pub dequant_rows: Option<usize>,
    pub gemm_debug: bool,

    pub sorted_gather: bool,
    pub segment_min: usize,

    /// Zero is no limit.
    pub inflight_mib: usize,
    /// Zero is off.
    pub watchdog_seconds: usize,
    pub finegrained: Option<bool>,
    pub allow_managed: bool,
    pub forbid_managed: bool,
    pub wave: Option<usize>,
    pub targets: Vec<String>,
}

impl Default for Rocm {
    fn default() -> Self {
        Self::resolve(&Environment::default())
    }
}

impl Rocm {
    pub(crate) fn resolve(env: &Environment) -> Self {
        // For variables whose declarations give them a value when unset.
        let on = |variable| env.switch(variable) == Some(true);
        let count = |variable| env.number(variable).unwrap_or_default();
        let prefixes =
            [&ROCM_PATH, &HIP_PATH, &CONDA_PREFIX].into_iter().filter_map(|prefix| env.path(prefix));
        let targets = env.text(&MLX_ROCM_ARCHITECTURES).unwrap_or_default();
        Self {
            library_dirs: env
                .path(&CELER_HIP_DIR)
                .into_iter()
                .chain(prefixes.map(|at| at.join("lib")))
                .collect(),
            fused_moe: env.switch(&MLXCEL_FUSED_MOE).unwrap_or(true),
            fused_moe_groups: count(&MLXCEL_FUSED_MOE_SGY),
            fused_moe_width: count(&MLXCEL_FUSED_MOE_MAX_DFF),
            expert_batched: on(&MLX_ROCM_GATHER_QMV_EXPERT_BATCHED),
            gather_wide: on(&MLX_ROCM_GATHER_QMV_USE_WARP),
            gather_lanes: env.number(&MLX_ROCM_GATHER_QMV_THREADS_PER_COL),
            grouped_prefill: on(&MLX_ROCM_GROUPED_PREFILL),
            grouped_prefill_items: count(&MLX_ROCM_GROUPED_PREFILL_MIN_B),
            grouped_on_matrix_cores: on(&MLX_ROCM_GATHER_QMV_USE_WMMA),
            qmv_wide: on(&MLX_ROCM_QMV_USE_WARP),
            qmv_lanes: env.number(&MLX_ROCM_QMV_THREADS_PER_COL),
            qmv_columns: env.number(&MLX_ROCM_QMV_COLS_PER_BLOCK),
            qmv_tile: env.number(&MLX_ROCM_QMV_TILE_N),
            force_low_cu: on(&MLX_ROCM_FORCE_LOW_CU),
            dequant_gemm: on(&MLX_ROCM_QMM_DEQUANT_GEMM),
            wmma_qmm: env.switch(&MLX_ROCM_WMMA_QMM),
            wmma_qmm_rows: env.number(&MLX_ROCM_WMMA_QMM_MAX_M),
            dequant_rows: env.number(&MLX_ROCM_QMM_DEQUANT_M_THRESHOLD),
            gemm_debug: on(&MLX_ROCM_GEMM_DEBUG),
            sorted_gather: on(&MLX_ROCM_SORTED_GATHER),
            segment_min: count(&MLX_ROCM_MOE_SEG_MIN),
            inflight_mib: count(&MLX_ROCM_MAX_INFLIGHT_MB),
            watchdog_seconds: count(&MLX_ROCM_GPU_WATCHDOG_SECS),
            finegrained: env.switch(&MLX_ROCM_FINEGRAINED),
            allow_managed: on(&MLX_ROCM_ALLOW_MANAGED_FALLBACK),
            forbid_managed: on(&MLX_ROCM_NO_MANAGED_FALLBACK),
            wave: env.number(&MLX_ROCM_FORCE_WARP_SIZE),
            targets: targets.split_terminator(';').map(String::from).collect(),
        }
    }
}
