//! The choice of a kernel for a matrix product in a step of so many rows.

use celer_core::ops::Stack;
use celer_core::{Abilities, DType, Format};
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::Operands;

use crate::target::{LOW_CU, MATRIX_CORES, STRIX};

/// Steps of up to this many rows must agree as bytes, so they all take one kernel.
pub(crate) const FEW_ROWS: usize = celer_core::BATCH_INVARIANT_ROWS;
/// Listing each expert's rows pays from this many items, and this many for each expert.
const BATCHED_ITEMS: usize = 64;
const BATCHED_RUN: usize = 4;
/// Where dequantizing beats the wide-load kernel, and on Strix the fused GEMM.
const DEQUANT_ROWS: usize = 32;
const STRIX_FUSED_ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Portable,
    /// The wide-load kernel. Each item of an expert reads its weights for itself.
    Gemv,
    /// The wide-load kernel, over each expert's listed items.
    ExpertBatched,
    /// The matrix cores, which decode the weights as they go.
    Gemm,
    /// The matrix cores, on weights that were first expanded to bf16.
    DequantGemm,
}

impl Route {
    pub(crate) fn choose(abilities: &Abilities, operands: &Operands, rows: usize) -> Self {
        let (format, settings) = (operands.matrix.format, abilities.settings.backend::<RocmSettings>());
        let quantized = matches!(format, Format::Quantized(_));
        // The matrix cores would round f32 weights to bf16.
        let matrix_cores = abilities.has(MATRIX_CORES) && format != Format::Dense(DType::F32);
        let gemv = |wide| if wide { Self::Gemv } else { Self::Portable };

        let Stack::PerExpert(experts) = operands.matmul.stack else {
            let gemm = match quantized {
                _ if !matrix_cores => None,
                true => Self::quantized_gemm(abilities, operands.matmul.stack, rows),
                false => (rows > FEW_ROWS).then_some(Self::Gemm),
            };
            return gemm.unwrap_or(gemv(settings.qmv_wide));
        };
        let items = rows * operands.slots.count as usize;
        let grouped = settings.grouped_prefill && settings.grouped_on_matrix_cores && matrix_cores;
        match quantized {
            _ if rows <= FEW_ROWS => gemv(settings.gather_wide),
            true if grouped && items >= settings.grouped_prefill_items => Self::Gemm,
            true if settings.expert_batched && items >= BATCHED_ITEMS.max(BATCHED_RUN * experts) => {
                Self::ExpertBatched
            }
            false if settings.sorted_gather && items / experts >= settings.segment_min => {
                if matrix_cores {
                    Self::Gemm
                } else {
                    Self::ExpertBatched
                }
            }
            _ => gemv(settings.gather_wide),
        }
    }

    fn quantized_gemm(abilities: &Abilities, stack: Stack, rows: usize) -> Option<Self> {
        let settings = abilities.settings.backend::<RocmSettings>();
        let fused = settings.wmma_qmm.unwrap_or(!abilities.has(LOW_CU)) && rows > FEW_ROWS;
        let dequant_from = if fused {
            let most_fused = settings.wmma_qmm_rows.or(abilities.has(STRIX).then_some(STRIX_FUSED_ROWS));
            most_fused.into_iter().chain(settings.dequant_rows).min()
        } else {
            settings.dequant_rows.or(Some(DEQUANT_ROWS))
        };
        let may_dequantize = settings.dequant_gemm && settings.wmma_qmm != Some(true) && stack == Stack::One;
        if may_dequantize && dequant_from.is_some_and(|from| rows >= from) {
            return Some(Self::DequantGemm);
        }
        fused.then_some(Self::Gemm)
    }
}
