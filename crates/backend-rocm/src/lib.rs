//! The ROCm backend, for HIP 6 and 7.
//!
//! HIP and its run-time compiler are loaded when a device is opened, so the binary starts without either.
//! The portable kernels of `celer-gpu-kernels` serve every op; this crate adds a wide-load GEMV,
//! matrix-core GEMM, attention and delta rule, and fused expert decode.

// HIP and hipRTC are C libraries.
#![allow(unsafe_code)]

mod attention;
mod comgr;
mod context;
mod delta_rule;
mod discovery;
mod driver;
#[cfg(test)]
mod header_check;
mod hip;
mod hiprtc;
mod integrated;
mod library;
mod matmul;
mod memory;
mod queue;
mod staging;
mod stream;
mod target;

use anyhow::Result;
use celer_core::{
    Abilities, BATCH_INVARIANT_ROWS, Backend, DType, Device, DeviceOptions, Precision, inventory, ops,
};
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{Compiler, Gpu, PORTABLE};

use crate::driver::Rocm;
use crate::hiprtc::Hiprtc;
use crate::target::Target;

/// The [set](celer_core::Provider::set) of this crate's providers.
const TUNED: &str = "rocm";

// After CUDA: beside an NVIDIA card, an AMD GPU is most often the processor's own small one.
inventory::submit!(Backend { name: "rocm", priority: 90, open });

fn open(options: &DeviceOptions) -> Result<Box<dyn Device>> {
    let settings = options.settings.backend::<RocmSettings>();
    let driver = Rocm::open(settings, options.by_name)?;
    let compiler = Hiprtc::open(settings, &driver.target)?;
    let abilities = abilities(&driver.target, options);
    Ok(Box::new(Gpu::new(driver, compiler, abilities, options.settings.kernel_cache.clone())))
}

/// The compiler and the abilities of a device with this processor, such as `gfx1151`. They need no GPU, so a test
/// can compile its kernels on any machine that has hipRTC.
pub fn compiling_for(processor: &str, options: &DeviceOptions) -> Result<(impl Compiler + use<>, Abilities)> {
    // Enough that it is not tuned as a small GPU.
    const MULTIPROCESSORS: usize = 20;
    let target = Target::new(processor, MULTIPROCESSORS);
    let compiler = Hiprtc::open(options.settings.backend::<RocmSettings>(), &target)?;
    Ok((compiler, abilities(&target, options)))
}

fn abilities(target: &Target, options: &DeviceOptions) -> Abilities {
    let settings = &options.settings;
    let fast = options.precision == Precision::Fast;
    let dtype = if fast { DType::Bf16 } else { DType::F32 };
    Abilities {
        kernel_sets: if fast { &[TUNED, PORTABLE] } else { &[PORTABLE] },
        features: target.features(settings.backend::<RocmSettings>()),
        precision: options.precision,
        activation: dtype,
        cache: dtype,
        default_switches: &[ops::FUSED_ADD_RMS_NORM.name, ops::FUSED_ROPE_QK_APPEND.name],
        bit_identical_switches: true,
        batch_invariant_rows: BATCH_INVARIANT_ROWS,
        deterministic: true,
        asynchronous: true,
        step_rows: 1024,
        max_patches: celer_gpu_kernels::MAX_PATCHES,
        matrix_alignment: [celer_gpu_kernels::TILE_ROWS, celer_gpu_kernels::TILE_COLS],
        lazy_state: false,
        settings: settings.clone(),
    }
}
