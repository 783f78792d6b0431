//! The ROCm backend, for HIP 6 and 7.
//!
//! HIP and its run-time compiler are loaded when a device is opened, so the binary starts without either.
//! The portable kernels of `celer-gpu-kernels` serve every op; this crate adds a wide-load matrix-vector
//! product, matrix-core GEMM and attention, and fused expert decode.

// HIP and hipRTC are C libraries.
#![allow(unsafe_code)]

mod attention;
mod driver;
mod gemm;
mod gemv;
mod hip;
mod hiprtc;
mod memory;
mod moe;
mod product;
mod route;
mod staging;
mod stream;
mod target;

use anyhow::Result;
use celer_core::{Abilities, Backend, DType, Device, DeviceOptions, Precision, inventory};
use celer_gpu_kernels::{Driver, Gpu, PORTABLE};

use crate::driver::Rocm;
use crate::hiprtc::Hiprtc;
use crate::target::Target;

/// The [set](celer_core::Provider::set) of this crate's providers.
const TUNED: &str = "rocm";

// After CUDA: beside an NVIDIA card, an AMD GPU is most often the processor's own small one.
inventory::submit!(Backend { name: "rocm", priority: 90, open });

fn open(options: &DeviceOptions) -> Result<Box<dyn Device>> {
    let driver = Rocm::open(&options.settings.rocm)?;
    let target = driver.target.clone();
    Ok(Box::new(device(driver, &target, options)?))
}

/// A device that compiles for a processor such as `gfx1151`, and runs on `driver`. Tests give it a driver
/// that runs nothing, to compile the kernels on a machine with no GPU.
#[doc(hidden)]
pub fn compiling_for(driver: impl Driver + 'static, processor: &str, options: &DeviceOptions) -> Result<Gpu> {
    let target = Target::new(processor, driver.hardware().processors);
    device(driver, &target, options)
}

fn device(driver: impl Driver + 'static, target: &Target, options: &DeviceOptions) -> Result<Gpu> {
    let settings = &options.settings;
    let compiler = Hiprtc::open(&settings.rocm, target)?;
    let fast = options.precision == Precision::Fast;
    let dtype = if fast { DType::Bf16 } else { DType::F32 };
    let abilities = Abilities {
        kernel_sets: if fast { &[TUNED, PORTABLE] } else { &[PORTABLE] },
        features: target.features(&settings.rocm),
        precision: options.precision,
        activation: dtype,
        cache: dtype,
        switched_fusions: true,
        step_rows: 1024,
        lazy_state: false,
        settings: settings.clone(),
    };
    Ok(Gpu::new(driver, compiler, abilities, settings.kernel_cache.clone()))
}
