//! The CUDA backend, for sm_80 and later.
//!
//! NVIDIA's driver and its run-time compiler are loaded when a device is opened, so the binary starts
//! without either. The portable kernels of `celer-gpu-kernels` serve every op; this crate adds tensor-core
//! kernels for matmuls and attention:
//!
//! | Rows in a step | Matmul | Attention |
//! |---|---|---|
//! | One or two (decode) | gemv.cu, or skinny_gemm.cu for a stack, as a phase of megakernel.cu | decode_attention.cu, usually a phase too |
//! | Up to 16 for each matrix | skinny_gemm.cu, as a phase | The same |
//! | More (prefill, large batches) | gemm_hopper.cu or gemm_ampere.cu | prefill_attention.cu for long spans, and decode_attention.cu for short ones |

// The driver and the compiler are C libraries.
#![allow(unsafe_code)]

mod attention;
mod chunked;
mod driver;
mod hardware;
mod headers;
mod matmul;
mod megakernel;
mod nvrtc;
mod ring;

use anyhow::Result;
use celer_core::{Abilities, Backend, DType, Device, DeviceOptions, Precision, inventory};
use celer_env_config::cuda::CudaSettings;
use celer_gpu_kernels::{Compiler, Driver, Gpu, PORTABLE};

use crate::driver::CudaDriver;
use crate::hardware::{HOPPER, is_hopper};
use crate::nvrtc::Nvrtc;

/// The [set](celer_core::Provider::set) of this crate's providers.
const KERNEL_SET: &str = "cuda";

inventory::submit!(Backend { name: "cuda", priority: 100, open });

fn open(options: &DeviceOptions) -> Result<Box<dyn Device>> {
    let driver = CudaDriver::open(options.settings.backend::<CudaSettings>())?;
    let architecture = driver.architecture;
    Ok(Box::new(device(driver, architecture, options)?))
}

/// A device that compiles for `architecture`, such as 90, and runs on `driver`. Tests give it a driver that
/// runs nothing, to compile the kernels on a machine with no GPU.
pub fn device(driver: impl Driver + 'static, architecture: u32, options: &DeviceOptions) -> Result<Gpu> {
    let settings = options.settings.backend::<CudaSettings>();
    let hopper = is_hopper(architecture, settings.portable);
    let compiler = Nvrtc::open(&settings.nvrtc_dirs, architecture, hopper)?;
    Ok(device_with_compiler(driver, compiler, hopper, options))
}

/// The same with any compiler. Tests give it one that compiles nothing, to see which kernels are asked for.
pub fn device_with_compiler(
    driver: impl Driver + 'static,
    compiler: impl Compiler + 'static,
    hopper: bool,
    options: &DeviceOptions,
) -> Gpu {
    // The tensor-core kernels work in bf16, so full precision leaves them out.
    let fast = options.precision == Precision::Fast;
    let dtype = if fast { DType::Bf16 } else { DType::F32 };
    let mut features = Vec::from_iter(hopper.then_some(HOPPER));
    if hopper && fast {
        features.push(Abilities::FP8_INPUTS);
    }
    let abilities = Abilities {
        kernel_sets: if fast { &[KERNEL_SET, PORTABLE] } else { &[PORTABLE] },
        features,
        precision: options.precision,
        activation: dtype,
        cache: dtype,
        default_switches: &[],
        bit_identical_switches: false,
        batch_invariant_rows: celer_core::BATCH_INVARIANT_ROWS,
        deterministic: true,
        asynchronous: true,
        step_rows: 2048,
        max_patches: celer_gpu_kernels::MAX_PATCHES,
        matrix_alignment: [celer_gpu_kernels::TILE_ROWS, celer_gpu_kernels::TILE_COLS],
        lazy_state: false,
        settings: options.settings.clone(),
    };
    Gpu::new(driver, compiler, abilities, options.settings.kernel_cache.clone())
        .with_linker(megakernel::linker)
}
