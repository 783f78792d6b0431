//! One matmul of the plan, with what is known about the GPU that will run it.

use std::ops::Range;

use anyhow::Result;
use celer_core::ops::{Matmul, Stack};
use celer_core::{DType, View};
use celer_gpu_kernels::{
    Address, Builder, Hardware, KernelSource, Operands, SourceFile, TILE_COLS, TILE_ROWS, Tensor, TiledMatrix,
};

use super::adapters::{Adapters, AdaptersArg};
use crate::hardware::HOPPER;
use crate::megakernel::{Ports, Region};

/// The bytes of one input row that meet one weight tile. The kernels read their inputs as bf16.
pub(super) const CHUNK_BYTES: usize = TILE_COLS * DType::Bf16.bytes();
/// The bytes of one input row that a GEMM takes at a time. That is a K tile: one chunk in bf16, and two in FP8.
pub(super) const K_TILE_BYTES: usize = CHUNK_BYTES;

pub(super) struct Problem {
    pub(super) operands: Operands,
    pub(super) adapters: Option<Adapters>,
    pub(super) hardware: Hardware,
    pub(super) hopper: bool,
    /// The GEMM rounds its inputs to FP8. The megakernel's phases never do.
    pub(super) fp8_inputs: bool,
    /// The blocks of the megakernel that run gemv.cu for it.
    pub(super) gemv_blocks: Range<usize>,
    /// What the next op reads of the outputs: the result, or that times the next norm's gain.
    next_input: Tensor,
}

impl Problem {
    pub(super) fn new(
        builder: &mut Builder,
        inputs: &[View],
        outputs: &[View],
        matmul: Matmul,
    ) -> Result<Self> {
        let operands = Operands::with_matmul(builder, inputs, outputs, matmul)?;
        let [y, gained, _] = builder.tensors(outputs);
        let adapters = matmul.epilogue.adapters.zip(matmul.inputs(inputs)?.adapter_ids);
        let adapters =
            adapters.map(|(factors, ids)| Adapters::new(builder, &operands, factors, builder.tensor(&ids)));
        Ok(Self {
            adapters: adapters.transpose()?,
            gemv_blocks: 0..builder.hardware().processors,
            next_input: if operands.matmul.epilogue.next_norm.is_some() { gained } else { y },
            fp8_inputs: builder.abilities().rounds_to_fp8(operands.matrix.format),
            operands,
            hardware: builder.hardware().clone(),
            hopper: builder.abilities().has(HOPPER),
        })
    }

    pub(super) fn matrix(&self) -> &TiledMatrix {
        &self.operands.matrix
    }

    pub(super) fn adapters_arg(&self) -> AdaptersArg {
        self.adapters.as_ref().map(|adapters| adapters.arg).unwrap_or_default()
    }

    /// Whether the weight is a stack of matrices, such as experts.
    pub(super) fn is_stack(&self) -> bool {
        self.operands.matmul.stack != Stack::One
    }

    /// Whether it is the second half of a split norm.
    pub(super) fn is_rescaled(&self) -> bool {
        self.operands.matmul.rescale_eps().is_some()
    }

    /// The items in this many rows. An item is a pair of a row and a slot, such as a token and one of its experts.
    pub(super) fn items(&self, rows: usize) -> usize {
        rows * self.operands.slot_count
    }

    /// Whether the input is already what the kernels copy: aligned bf16, in whole tiles.
    pub(super) fn input_is_ready(&self) -> bool {
        let x = &self.operands.x;
        x.is_aligned_bf16() && self.matrix().cols.is_multiple_of(TILE_COLS)
    }

    /// The columns of the input, once it is padded to whole tiles.
    pub(super) fn padded_cols(&self) -> usize {
        self.matrix().chunks() * TILE_COLS
    }

    pub(super) fn k_tile_chunks(&self) -> usize {
        if self.fp8_inputs { 2 } else { 1 }
    }

    pub(super) fn k_tiles(&self) -> usize {
        self.matrix().chunks().div_ceil(self.k_tile_chunks())
    }

    /// What a phase with this many rows of `x` may be forwarded, and may forward.
    pub(super) fn ports(&self, rows: usize, x: Tensor) -> Ports {
        // gemv.cu loads the residual ahead of the barrier, and not from the forwarded copy.
        let residual = self.operands.epilogue.residual.data;
        Ports {
            // The shrunk inputs come from the phase just before, which forwards nothing.
            input: Region::of(x, rows).filter(|x| !x.may_share_value(residual) && self.adapters.is_none()),
            has_other_input: residual != Address::NULL,
            has_other_output: self.operands.matmul.epilogue.next_norm.is_some(),
            output: Region::of(self.next_input, rows)
                .filter(|_| self.matrix().rows.is_multiple_of(TILE_ROWS)),
        }
    }

    /// A kernel with this matmul's macros.
    pub(super) fn kernel(&self, file: SourceFile, entry: &'static str) -> KernelSource {
        Adapters::define(self.adapters.as_ref(), self.operands.kernel.sibling(file, entry))
    }
}
