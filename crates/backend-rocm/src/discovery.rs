//! Starts HIP, and chooses among the GPUs that it lists.

use std::cmp::Reverse;
use std::ffi::c_int;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use celer_gpu_kernels::Hardware;

use crate::hip::{self, Api};
use crate::library::c_text;
use crate::target::Target;

const NO_GPU: &str = "HIP found no AMD GPU. If there is one, load the amdgpu driver and give this user access to \
     /dev/kfd and /dev/dri (the `render` group)";

/// The file through which HIP reaches the kernel's driver, on Linux and on WSL.
const DEVICE_FILES: [&str; 2] = ["/dev/kfd", "/dev/dxg"];

/// A GPU that HIP lists.
pub(crate) struct Candidate {
    pub(crate) ordinal: c_int,
    pub(crate) integrated: bool,
    pub(crate) target: Target,
    pub(crate) hardware: Hardware,
}

/// Whether the machine may have an AMD GPU. It is told without loading HIP.
pub(crate) fn has_device_file() -> bool {
    DEVICE_FILES.iter().any(|file| Path::new(file).exists())
}

/// A discrete GPU if there is one, and of several the first with the most compute units.
pub(crate) fn best_gpu(api: &Api) -> Result<Candidate> {
    // SAFETY: it takes only an integer.
    let started = unsafe { (api.hipInit)(0) };
    ensure!(started != hip::hipErrorNoDevice, NO_GPU);
    api.check(started).context(NO_GPU)?;
    // SAFETY: it writes an integer.
    let count = unsafe { api.output(|count| (api.hipGetDeviceCount)(count)) }.context(NO_GPU)?;

    let mut usable = Vec::new();
    let mut last_error = None;
    for ordinal in 0..count {
        match describe(api, ordinal) {
            Ok(gpu) => usable.push(gpu),
            Err(error) => last_error = Some(error),
        }
    }
    let preference = |gpu: &Candidate| (!gpu.integrated, gpu.target.compute_units, Reverse(gpu.ordinal));
    match usable.into_iter().max_by_key(preference) {
        Some(best) => Ok(best),
        None => Err(last_error.context(NO_GPU)?),
    }
}

fn describe(api: &Api, ordinal: c_int) -> Result<Candidate> {
    // SAFETY: it writes the properties, which are bytes.
    let properties = unsafe { api.output(|all| (api.hipGetDevicePropertiesR0600)(all, ordinal))? };
    let attribute = |which| -> Result<usize> {
        // SAFETY: it writes an integer.
        let value = unsafe { api.output(|value| (api.hipDeviceGetAttribute)(value, which, ordinal))? };
        Ok(value as usize)
    };
    let processors = attribute(hip::hipDeviceAttributeMultiprocessorCount)?;
    let target = Target::new(&c_text(&properties.gcnArchName), processors);
    let name = format!("{} ({})", c_text(&properties.name), target.processor);
    let wave_size = attribute(hip::hipDeviceAttributeWarpSize)?;
    ensure!(
        wave_size == target.wave_size,
        "{name} has waves of {wave_size} lanes, which the kernels don't expect of it"
    );
    let shared_memory = attribute(hip::hipDeviceAttributeMaxSharedMemoryPerBlock)?;
    let integrated = attribute(hip::hipDeviceAttributeIntegrated)? != 0;
    Ok(Candidate { ordinal, integrated, target, hardware: Hardware { name, processors, shared_memory } })
}
