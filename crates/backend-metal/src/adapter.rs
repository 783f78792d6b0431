//! Finds the best adapter, and sums up what kernels may assume of it.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use celer_core::NoSuchGpu;
use wgpu::{Adapter, Backend, CooperativeScalarType, DeviceType, Features};

use crate::buffer::BINDING_ALIGNMENT;

/// What every kernel needs.
pub(crate) const REQUIRED_FEATURES: Features =
    Features::SUBGROUP.union(Features::SHADER_F16).union(Features::IMMEDIATES);
const REQUIRED_WORKGROUP_BYTES: u32 = 32 << 10;
const REQUIRED_WORKGROUP_THREADS: u32 = 512;

/// wgpu reports a range of 4 to 64 for Metal, but Apple's own GPUs have this many lanes.
const APPLE_SUBGROUP_SIZE: u32 = 32;
/// The sizes of cooperative matrix that the kernels can use, best first.
const FRAGMENT_SIZES: [u32; 2] = [16, 8];
/// The cooperative kernels have up to eight subgroups in a workgroup.
const MAX_COOPERATIVE_SUBGROUP_SIZE: u32 = REQUIRED_WORKGROUP_THREADS / 8;

/// All that decides which kernels are made, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub(crate) min_subgroup_size: usize,
    /// The size that kernels are laid out for. They are still correct at any other.
    pub(crate) expected_subgroup_size: usize,
    /// The rows and columns of its cooperative matrices, if it has any that multiply f16 into f32.
    pub(crate) fragment_size: Option<usize>,
    pub(crate) max_binding_bytes: usize,
    /// The most bindings that one kernel can have.
    pub(crate) max_bindings: usize,
    /// Whether even the built-in kernels check their indices.
    pub(crate) check_bounds: bool,
    /// Whether marked loops are unrolled, which a software adapter takes too long to compile.
    pub(crate) unroll_loops: bool,
}

impl Hardware {
    pub(crate) fn of(adapter: &Adapter) -> Self {
        let info = adapter.get_info();
        let limits = adapter.limits();
        let subgroup_size =
            if info.backend == Backend::Metal { APPLE_SUBGROUP_SIZE } else { info.subgroup_max_size };
        // Kernels index a binding's bytes with 32 bits.
        let binding_bytes =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(u32::MAX.into()) as usize;
        let software = is_software(adapter);
        Self {
            min_subgroup_size: info.subgroup_min_size as usize,
            expected_subgroup_size: subgroup_size as usize,
            fragment_size: fragment_size(adapter, subgroup_size),
            max_binding_bytes: binding_bytes / BINDING_ALIGNMENT * BINDING_ALIGNMENT,
            max_bindings: limits.max_storage_buffers_per_shader_stage as usize,
            check_bounds: software,
            unroll_loops: !software,
        }
    }
}

fn fragment_size(adapter: &Adapter, subgroup_size: u32) -> Option<usize> {
    let info = adapter.get_info();
    // wgpu also offers cooperative matrices on the GPUs of Intel Macs, though Apple lists them only for its own.
    let is_intel_mac = info.backend == Backend::Metal && !info.name.starts_with("Apple");
    if is_intel_mac || !adapter.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX) {
        return None;
    }
    let offered = adapter.cooperative_matrix_properties();
    for size in FRAGMENT_SIZES {
        let is_offered = offered.iter().any(|matrix| {
            matrix.m_size == size
                && matrix.n_size == size
                && matrix.k_size == size
                && matrix.ab_type == CooperativeScalarType::F16
                && matrix.cr_type == CooperativeScalarType::F32
        });
        if is_offered && (size..=MAX_COOPERATIVE_SUBGROUP_SIZE).contains(&subgroup_size) {
            return Some(size as usize);
        }
    }
    None
}

/// The best adapter that can run the kernels. A software one is taken only if it is allowed.
pub(crate) fn find(api: Backend, allow_software: bool) -> Result<Adapter> {
    let apple = cfg!(target_vendor = "apple");
    ensure!(apple || api != Backend::Metal, NoSuchGpu("Metal needs a Mac"));
    ensure!(!apple || api == Backend::Metal, NoSuchGpu("a Mac has no Vulkan; use the metal backend"));
    // Listing adapters loads every driver that is installed, and a software one is slow to load.
    ensure!(allow_software || may_have_gpu(), NoSuchGpu("this machine has no GPU device"));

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
    adapters.retain(|adapter| allow_software || !is_software(adapter));
    let best = adapters
        .into_iter()
        .min_by_key(Drawbacks::of)
        .context("the only adapter is software, which runs only when its backend is named")?;
    if let Some(missing) = missing_requirement(&best) {
        bail!("{} lacks {missing}", best.get_info().name);
    }
    Ok(best)
}

/// What counts against an adapter. The fields are compared in order, so the first matters most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    software: bool,
    unusable: bool,
    not_discrete: bool,
}

impl Drawbacks {
    fn of(adapter: &Adapter) -> Self {
        Self {
            software: is_software(adapter),
            unusable: missing_requirement(adapter).is_some(),
            not_discrete: adapter.get_info().device_type != DeviceType::DiscreteGpu,
        }
    }
}

fn is_software(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::Cpu
}

fn missing_requirement(adapter: &Adapter) -> Option<String> {
    let missing_features = REQUIRED_FEATURES - adapter.features();
    if !missing_features.is_empty() {
        return Some(missing_features.to_string());
    }
    let limits = adapter.limits();
    if limits.max_compute_workgroup_storage_size < REQUIRED_WORKGROUP_BYTES
        || limits.max_compute_invocations_per_workgroup < REQUIRED_WORKGROUP_THREADS
    {
        let kibibytes = REQUIRED_WORKGROUP_BYTES >> 10;
        return Some(format!("workgroups of {REQUIRED_WORKGROUP_THREADS} threads and {kibibytes} KiB"));
    }
    None
}

fn may_have_gpu() -> bool {
    /// On Linux, a GPU's driver makes one of these.
    const DEVICE_FILES: [&str; 3] = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"];
    !cfg!(target_os = "linux") || DEVICE_FILES.iter().any(|path| fs::exists(path).unwrap_or(true))
}
