//! A GPU as the rest of celer sees it: what it can do, and how a plan is loaded on it.

use anyhow::Result;
use celer_core::{Abilities, DType, Device, DeviceOptions, Plan, Precision, Program};

use crate::adapter::Hardware;
use crate::gpu::Gpu;
use crate::program::GpuProgram;
use crate::provide::KERNEL_SET;
use crate::providers::COOPERATIVE_MATRICES;

/// The size of a row of logits in the largest vocabularies. A step's logits must fit one binding.
const WIDEST_ROW_BYTES: usize = 1 << 20;
const MAX_STEP_ROWS: usize = 512;
/// The size of a vision tower's widest rows, which must fit one binding too.
const WIDEST_PATCH_BYTES: usize = 32 << 10;
/// A row may be a workgroup, and a grid has no more than this along one axis.
const MAX_WORKGROUPS: usize = 65_535;

pub(crate) fn abilities(hardware: &Hardware, options: &DeviceOptions) -> Abilities {
    let fast = options.precision == Precision::Fast;
    let cooperative = fast && hardware.fragment_size.is_some();
    Abilities {
        kernel_sets: &[KERNEL_SET],
        features: if cooperative { vec![COOPERATIVE_MATRICES] } else { Vec::new() },
        precision: options.precision,
        activation: DType::F32,
        cache: if fast { DType::F16 } else { DType::F32 },
        default_switches: &[],
        bit_identical_switches: false,
        batch_invariant_rows: celer_core::BATCH_INVARIANT_ROWS,
        deterministic: true,
        asynchronous: true,
        step_rows: (hardware.max_binding_bytes / WIDEST_ROW_BYTES).clamp(1, MAX_STEP_ROWS),
        max_patches: (hardware.max_binding_bytes / WIDEST_PATCH_BYTES).min(MAX_WORKGROUPS),
        matrix_alignment: [crate::matrix::PANEL_ROWS, crate::matrix::COL_ALIGNMENT],
        lazy_state: false,
        settings: options.settings.clone(),
    }
}

impl Device for Gpu {
    fn describe(&self) -> String {
        let info = self.adapter.get_info();
        let matrices = match self.hardware.fragment_size {
            Some(size) => format!("{size}x{size}"),
            None => "no".into(),
        };
        let software = if info.device_type == wgpu::DeviceType::Cpu { "software, " } else { "" };
        format!("{} ({software}{matrices} matrix instructions)", info.name)
    }

    fn fingerprint(&self) -> String {
        format!("{:?} {:?}", self.adapter.get_info(), self.hardware)
    }

    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn free_memory(&self) -> Result<u64> {
        crate::memory::free(&self.adapter, &self.device)
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        let program = self.catch_errors(|| GpuProgram::new(self.clone(), plan))?;
        Ok(Box::new(program))
    }
}
