//! The choice of kernels for a matmul in a step of so many rows.

use celer_core::ops::Stack;
use celer_core::{BATCH_INVARIANT_ROWS, DType, Format};

use super::call::MatmulCall;
use crate::target::{LOW_CU, MATRIX_CORES, STRIX};

/// Grouping the items by expert pays from this many items in all, and this many for each expert.
const MIN_BATCHED_ITEMS: usize = 64;
const MIN_BATCHED_ITEMS_PER_EXPERT: usize = 4;
/// From this many rows on, dequantizing first beats the wide-load kernel.
const DEQUANTIZE_BEATS_GEMV_ROWS: usize = 32;
/// From this many rows on, on Strix, it beats the GEMM that dequantizes as it goes too.
const DEQUANTIZE_BEATS_GEMM_ROWS_ON_STRIX: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    /// The kernel that CUDA shares.
    Portable,
    /// The wide-load kernel. Each item of an expert reads its weights for itself.
    Gemv,
    /// The wide-load kernel, over items that are grouped by expert.
    ExpertBatchedGemv,
    /// The matrix cores, with weights that are dequantized as they are read.
    Gemm,
    /// The same, over items that are grouped by expert.
    GroupedGemm,
    /// The matrix cores, with weights that were first expanded to bf16.
    DequantizeThenGemm,
}

impl Strategy {
    pub(super) fn choose(call: &MatmulCall, rows: usize) -> Self {
        let settings = call.settings();
        let (for_many_rows, may_load_wide) = match call.operands.matmul.stack {
            Stack::PerExpert(experts) | Stack::PerAdapter(experts) => {
                (grouped_by_expert(call, experts, rows), settings.gather_wide)
            }
            Stack::One | Stack::PerHead(_) => (on_matrix_cores(call, rows), settings.qmv_wide),
        };
        match for_many_rows {
            Some(strategy) => strategy,
            None if may_load_wide => Self::Gemv,
            None => Self::Portable,
        }
    }
}

fn is_quantized(call: &MatmulCall) -> bool {
    matches!(call.operands.matrix.format, Format::Quantized(_))
}

fn can_use_matrix_cores(call: &MatmulCall) -> bool {
    // They would round f32 weights to bf16.
    call.abilities.has(MATRIX_CORES) && call.operands.matrix.format != Format::Dense(DType::F32)
}

/// The strategy for experts, if the step is long enough for grouping its items to pay.
fn grouped_by_expert(call: &MatmulCall, experts: usize, rows: usize) -> Option<Strategy> {
    if rows <= BATCH_INVARIANT_ROWS {
        return None;
    }
    let settings = call.settings();
    let items = rows * call.slots();
    let wants_gemm;
    let wants_batched_gemv;
    if is_quantized(call) {
        wants_gemm = settings.grouped_prefill
            && settings.grouped_on_matrix_cores
            && items >= settings.grouped_prefill_items;
        wants_batched_gemv =
            settings.expert_batched && items >= MIN_BATCHED_ITEMS.max(MIN_BATCHED_ITEMS_PER_EXPERT * experts);
    } else {
        wants_gemm = settings.sorted_gather && items / experts >= settings.segment_min;
        wants_batched_gemv = wants_gemm;
    }

    if wants_gemm && can_use_matrix_cores(call) {
        Some(Strategy::GroupedGemm)
    } else if wants_batched_gemv {
        Some(Strategy::ExpertBatchedGemv)
    } else {
        None
    }
}

/// The strategy for a matmul with no experts, if it should use the matrix cores in a step this long.
fn on_matrix_cores(call: &MatmulCall, rows: usize) -> Option<Strategy> {
    if !can_use_matrix_cores(call) {
        return None;
    }
    let mut gemm_applies = rows > BATCH_INVARIANT_ROWS;
    if is_quantized(call) {
        gemm_applies &= call.settings().wmma_qmm.unwrap_or(!call.abilities.has(LOW_CU));
        if should_dequantize_first(call, rows, gemm_applies) {
            return Some(Strategy::DequantizeThenGemm);
        }
    }
    if gemm_applies { Some(Strategy::Gemm) } else { None }
}

/// `gemm_applies` says that the alternative is the GEMM, rather than the wide-load kernel.
fn should_dequantize_first(call: &MatmulCall, rows: usize, gemm_applies: bool) -> bool {
    let settings = call.settings();
    let is_forbidden = !settings.dequant_gemm || settings.wmma_qmm == Some(true);
    if is_forbidden || call.operands.matmul.stack != Stack::One {
        return false;
    }
    if !gemm_applies {
        return rows >= settings.dequant_rows.unwrap_or(DEQUANTIZE_BEATS_GEMV_ROWS);
    }
    let is_past_gemms_limit = match settings.wmma_qmm_rows {
        Some(limit) => rows >= limit,
        None => call.abilities.has(STRIX) && rows >= DEQUANTIZE_BEATS_GEMM_ROWS_ON_STRIX,
    };
    is_past_gemms_limit || settings.dequant_rows.is_some_and(|threshold| rows >= threshold)
}
