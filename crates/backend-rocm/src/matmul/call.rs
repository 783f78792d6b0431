//! One matmul of a plan, with its operands in device memory.

use celer_core::Abilities;
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{DeviceStep, KernelSource, Operands, SourceFile, TILE_COLS};

pub(super) struct MatmulCall {
    pub(super) operands: Operands,
    pub(super) abilities: Abilities,
}

impl MatmulCall {
    pub(super) fn settings(&self) -> &RocmSettings {
        self.abilities.settings.backend()
    }

    /// The rows of its input in this step.
    pub(super) fn rows(&self, step: &DeviceStep) -> usize {
        step.count(self.operands.x.rows)
    }

    /// The row count that decides its kernel in this step.
    pub(super) fn nominal_rows(&self, step: &DeviceStep) -> usize {
        step.shape.nominal_count(self.operands.x.rows)
    }

    /// The matrices that each row is multiplied by.
    pub(super) fn slots(&self) -> usize {
        self.operands.slot_count
    }

    pub(super) fn has_experts(&self) -> bool {
        self.operands.matmul.stack.chosen_among().is_some()
    }

    /// A kernel with the macros that every matmul kernel here needs.
    pub(super) fn kernel(&self, file: SourceFile, entry: &'static str) -> KernelSource {
        let Operands { kernel, x, matrix, .. } = &self.operands;
        let is_aligned = x.is_aligned() && matrix.cols.is_multiple_of(TILE_COLS);
        kernel.sibling(file, entry).define("NAME", entry).define("X_ALIGNED", is_aligned)
    }
}
