//! The ROCm backend, for HIP 6 and 7.
//!
//! HIP and its run-time compiler are loaded when a device is opened, so the binary starts without either.
//! The portable kernels of `celer-gpu-kernels` serve every op; this crate adds a wide-load matrix-vector
//! product, matrix-core GEMM and attention, and fused expert decode.

// HIP and hipRTC are C libraries.
#![allow(unsafe_code)]

mod attention;
mod comgr;
mod driver;
mod gemm;
mod gemv;
mod hip;
mod hiprtc;
mod library;
mod memory;
mod moe;
mod product;
mod route;
mod staging;
mod stream;
mod target;
#[cfg(test)]
mod tests;

use anyhow::Result;
use celer_core::{Abilities, Backend, DType, Device, DeviceOptions, Precision, inventory};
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
    let settings = &options.settings;
    let driver = Rocm::open(settings.backend::<RocmSettings>(), options.by_name)?;
    let (compiler, abilities) = (
        Hiprtc::open(settings.backend::<RocmSettings>(), &driver.target)?,
        abilities(&driver.target, options),
    );
    Ok(Box::new(Gpu::new(driver, compiler, abilities, settings.kernel_cache.clone())))
}

/// All of a device but its driver, for a processor such as `gfx1151`. Tests compile kernels with it where
/// there is no GPU.
#[doc(hidden)]
pub fn compiling_for(processor: &str, options: &DeviceOptions) -> Result<(impl Compiler + use<>, Abilities)> {
    const MULTIPROCESSORS: usize = 20;
    let target = Target::new(processor, MULTIPROCESSORS);
    Ok((Hiprtc::open(options.settings.backend::<RocmSettings>(), &target)?, abilities(&target, options)))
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
        default_switches: &[
            celer_core::ops::FUSED_ADD_RMS_NORM.name,
            celer_core::ops::FUSED_ROPE_QK_APPEND.name,
        ],
        bit_identical_switches: true,
        batch_invariant_rows: celer_core::BATCH_INVARIANT_ROWS,
        asynchronous: true,
        step_rows: 1024,
        lazy_state: false,
        settings: settings.clone(),
    }
}
