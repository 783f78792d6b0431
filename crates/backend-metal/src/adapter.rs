//! Finds the best adapter, and sums up what kernels may assume of it.

use std::fs;

use anyhow::{Context, Result, ensure};
use wgpu::{Adapter, Backend, CooperativeScalarType, DeviceType, Features};

/// What every kernel needs.
pub(crate) const NEEDED: Features =
    Features::SUBGROUP.union(Features::SHADER_F16).union(Features::IMMEDIATES);

/// All that decides which kernels are made, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub(crate) least_subgroup: usize,
    /// The size that kernels are laid out for. They are right at any other.
    pub(crate) likely_subgroup: usize,
    /// The side of its cooperative matrices, which multiply f16 into f32.
    pub(crate) matrix_side: Option<usize>,
    /// The most that one binding can cover.
    pub(crate) binding_bytes: usize,
    /// The most bindings that one kernel can have.
    pub(crate) bindings: usize,
    /// Kernels check their indices.
    pub(crate) checked: bool,
    /// Marked loops are written out, which a software adapter takes too long to compile.
    pub(crate) unrolled: bool,
}

impl Hardware {
    pub(crate) fn of(adapter: &Adapter) -> Self {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let offered = adapter.cooperative_matrix_properties();
        let offers = |side: &u32| {
            offered.iter().any(|matrix| {
                [matrix.m_size, matrix.n_size, matrix.k_size] == [*side; 3]
                    && (matrix.ab_type, matrix.cr_type)
                        == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            })
        };
        let metal = info.backend == Backend::Metal;
        // wgpu gives Metal's range as 4 to 64, but Apple's own GPUs run 32 lanes.
        let likely_subgroup = if metal { 32 } else { info.subgroup_max_size };
        // wgpu also offers matrices on the GPUs of Intel Macs, though Apple lists them only for its own.
        let usable = adapter.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
            && (!metal || info.name.starts_with("Apple"));
        let side =
            [16, 8].into_iter().filter(|&side| usable && (side..=64).contains(&likely_subgroup)).find(offers);
        let software = info.device_type == DeviceType::Cpu;
        Self {
            least_subgroup: info.subgroup_min_size as usize,
            likely_subgroup: likely_subgroup as usize,
            matrix_side: side.map(|side| side as usize),
            // Kernels index a binding's bytes with 32 bits.
            binding_bytes: (limits
                .max_storage_buffer_binding_size
                .min(limits.max_buffer_size)
                .min(u32::MAX.into())
                & !255) as usize,
            bindings: limits.max_storage_buffers_per_shader_stage as usize,
            checked: software,
            unrolled: !software,
        }
    }
}

/// The best adapter that can run the kernels. One that is only software must be allowed.
pub(crate) fn find(api: Backend, allow_software: bool) -> Result<Adapter> {
    let apple = cfg!(target_vendor = "apple");
    ensure!(apple || api != Backend::Metal, "Metal needs a Mac");
    ensure!(!apple || api == Backend::Metal, "a Mac has no Vulkan; use the metal backend");
    // Listing adapters loads every driver that is installed, and a software one is slow to load.
    ensure!(allow_software || may_have_gpu(), "this machine has no GPU device");

    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: api.into(),
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(api.into()));
    ensure!(
        !adapters.is_empty(),
        "no adapter was found; install the GPU's driver and, for Vulkan, its loader"
    );
    adapters.retain(|adapter| allow_software || adapter.get_info().device_type != DeviceType::Cpu);
    let best = adapters.into_iter().min_by_key(|adapter| {
        let kind = adapter.get_info().device_type;
        (kind == DeviceType::Cpu, lacks(adapter).is_some(), kind != DeviceType::DiscreteGpu)
    });
    let best = best.context("the only adapter is software, which runs only when its backend is named")?;
    lacks(&best).map_or(Ok(best.clone()), |what| anyhow::bail!("{} lacks {what}", best.get_info().name))
}

fn lacks(adapter: &Adapter) -> Option<String> {
    let (missing, limits) = (NEEDED - adapter.features(), adapter.limits());
    let roomy = limits.max_compute_workgroup_storage_size >= 32 << 10
        && limits.max_compute_invocations_per_workgroup >= 512;
    if missing.is_empty() {
        (!roomy).then(|| "workgroups of 512 threads and 32 KiB".into())
    } else {
        Some(missing.to_string())
    }
}

/// On Linux, a GPU's driver makes one of these device files.
fn may_have_gpu() -> bool {
    !cfg!(target_os = "linux")
        || ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"].iter().any(|path| fs::exists(path).unwrap_or(true))
}
