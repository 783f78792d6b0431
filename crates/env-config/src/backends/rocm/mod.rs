//! The settings of the ROCm backend.

mod variables;

use std::path::PathBuf;

pub use self::variables::SECTION_TITLE;
use self::variables::*;
use super::cuda::variables::CONDA_PREFIX;
use crate::registry::{BackendSettings, Prefix, Registration};
use crate::values::Values;
use crate::variable::Variable;

/// The settings of the ROCm backend. Each field names its variable, whose row in the manual explains it. `None`
/// leaves the choice to the backend.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RocmSettings {
    /// Folders to look for HIP in, best first.
    pub library_dirs: Vec<PathBuf>,

    /// `MLXCEL_FUSED_MOE`.
    pub fused_moe: bool,
    /// `MLXCEL_FUSED_MOE_SGY`.
    pub fused_moe_groups: usize,
    /// `MLXCEL_FUSED_MOE_MAX_DFF`.
    pub fused_moe_width: usize,

    /// `MLX_ROCM_GATHER_QMV_EXPERT_BATCHED`.
    pub expert_batched: bool,
    /// `MLX_ROCM_GATHER_QMV_USE_WARP`.
    pub gather_wide: bool,
    /// `MLX_ROCM_GATHER_QMV_THREADS_PER_COL`.
    pub gather_lanes: Option<usize>,
    /// `MLX_ROCM_GROUPED_PREFILL`.
    pub grouped_prefill: bool,
    /// `MLX_ROCM_GROUPED_PREFILL_MIN_B`.
    pub grouped_prefill_items: usize,
    /// `MLX_ROCM_GATHER_QMV_USE_WMMA`.
    pub grouped_on_matrix_cores: bool,

    /// `MLX_ROCM_QMV_USE_WARP`.
    pub qmv_wide: bool,
    /// `MLX_ROCM_QMV_THREADS_PER_COL`.
    pub qmv_lanes: Option<usize>,
    /// `MLX_ROCM_QMV_COLS_PER_BLOCK`.
    pub qmv_columns: Option<usize>,
    /// `MLX_ROCM_QMV_TILE_N`.
    pub qmv_tile: Option<usize>,
    /// `MLX_ROCM_FORCE_LOW_CU`.
    pub force_low_cu: bool,

    /// `MLX_ROCM_QMM_DEQUANT_GEMM`.
    pub dequant_gemm: bool,
    /// `MLX_ROCM_WMMA_QMM`.
    pub wmma_qmm: Option<bool>,
    /// `MLX_ROCM_WMMA_QMM_MAX_M`.
    pub wmma_qmm_rows: Option<usize>,
    /// `MLX_ROCM_QMM_DEQUANT_M_THRESHOLD`.
    pub dequant_rows: Option<usize>,
    /// `MLX_ROCM_GEMM_DEBUG`.
    pub gemm_debug: bool,

    /// `MLX_ROCM_SORTED_GATHER`.
    pub sorted_gather: bool,
    /// `MLX_ROCM_MOE_SEG_MIN`.
    pub segment_min: usize,

    /// `MLX_ROCM_MAX_INFLIGHT_MB`. Zero is no limit.
    pub inflight_mib: usize,
    /// `MLX_ROCM_GPU_WATCHDOG_SECS`. Zero is off.
    pub watchdog_seconds: usize,
    /// `MLX_ROCM_FINEGRAINED`.
    pub finegrained: Option<bool>,
    /// `MLX_ROCM_ALLOW_MANAGED_FALLBACK`.
    pub allow_managed: bool,
    /// `MLX_ROCM_NO_MANAGED_FALLBACK`.
    pub forbid_managed: bool,
    /// `MLX_ROCM_FORCE_WARP_SIZE`.
    pub wave: Option<usize>,
    /// `MLX_ROCM_ARCHITECTURES`.
    pub targets: Vec<String>,
}

inventory::submit!(Registration::of::<RocmSettings>());

impl BackendSettings for RocmSettings {
    const NAME: &str = "rocm";
    const VARIABLES: &[Variable] = variables::VARIABLES;
    const PREFIX: Option<Prefix> = Some(Prefix { text: "MLX_ROCM_", warning_tag: "[ROCm] " });

    fn resolve(values: &Values) -> Self {
        let count = |variable| values.number(variable).expect("its parser gives it a value when unset");
        let targets = values.text(&MLX_ROCM_ARCHITECTURES).unwrap_or_default();
        Self {
            library_dirs: library_dirs(values),
            fused_moe: values.is_on(&MLXCEL_FUSED_MOE),
            fused_moe_groups: count(&MLXCEL_FUSED_MOE_SGY),
            fused_moe_width: count(&MLXCEL_FUSED_MOE_MAX_DFF),
            expert_batched: values.is_on(&MLX_ROCM_GATHER_QMV_EXPERT_BATCHED),
            gather_wide: values.is_on(&MLX_ROCM_GATHER_QMV_USE_WARP),
            gather_lanes: values.number(&MLX_ROCM_GATHER_QMV_THREADS_PER_COL),
            grouped_prefill: values.is_on(&MLX_ROCM_GROUPED_PREFILL),
            grouped_prefill_items: count(&MLX_ROCM_GROUPED_PREFILL_MIN_B),
            grouped_on_matrix_cores: values.is_on(&MLX_ROCM_GATHER_QMV_USE_WMMA),
            qmv_wide: values.is_on(&MLX_ROCM_QMV_USE_WARP),
            qmv_lanes: values.number(&MLX_ROCM_QMV_THREADS_PER_COL),
            qmv_columns: values.number(&MLX_ROCM_QMV_COLS_PER_BLOCK),
            qmv_tile: values.number(&MLX_ROCM_QMV_TILE_N),
            force_low_cu: values.is_on(&MLX_ROCM_FORCE_LOW_CU),
            dequant_gemm: values.is_on(&MLX_ROCM_QMM_DEQUANT_GEMM),
            wmma_qmm: values.switch(&MLX_ROCM_WMMA_QMM),
            wmma_qmm_rows: values.number(&MLX_ROCM_WMMA_QMM_MAX_M),
            dequant_rows: values.number(&MLX_ROCM_QMM_DEQUANT_M_THRESHOLD),
            gemm_debug: values.is_on(&MLX_ROCM_GEMM_DEBUG),
            sorted_gather: values.is_on(&MLX_ROCM_SORTED_GATHER),
            segment_min: count(&MLX_ROCM_MOE_SEG_MIN),
            inflight_mib: count(&MLX_ROCM_MAX_INFLIGHT_MB),
            watchdog_seconds: count(&MLX_ROCM_GPU_WATCHDOG_SECS),
            finegrained: values.switch(&MLX_ROCM_FINEGRAINED),
            allow_managed: values.is_on(&MLX_ROCM_ALLOW_MANAGED_FALLBACK),
            forbid_managed: values.is_on(&MLX_ROCM_NO_MANAGED_FALLBACK),
            wave: values.number(&MLX_ROCM_FORCE_WARP_SIZE),
            targets: targets.split_terminator(';').map(String::from).collect(),
        }
    }
}

fn library_dirs(values: &Values) -> Vec<PathBuf> {
    let mut folders = Vec::from_iter(values.path(&CELER_HIP_DIR));
    for variable in [&ROCM_PATH, &HIP_PATH, &CONDA_PREFIX] {
        if let Some(prefix) = values.path(variable) {
            folders.push(prefix.join("lib"));
        }
    }
    folders
}
