//! Which kind of memory to allocate, and how much there is.

use std::fs;
use std::path::Path;
use std::ptr::{self, NonNull};

use anyhow::{Context as _, Result};
use celer_gpu_kernels::Address;

use crate::driver::Context;
use crate::{hip, library};

pub(crate) fn allocate(context: &Context, bytes: usize) -> Result<Address> {
    let (api, mut address) = (context.bound()?, ptr::null_mut());
    // SAFETY: each call writes the address.
    api.check(unsafe {
        let status = if context.settings.finegrained.unwrap_or(context.integrated) {
            (api.hipExtMallocWithFlags)(&mut address, bytes, hip::hipDeviceMallocFinegrained)
        } else {
            (api.hipMalloc)(&mut address, bytes)
        };
        if status == hip::hipErrorOutOfMemory && may_use_managed(context) {
            (api.hipMallocManaged)(&mut address, bytes, hip::hipMemAttachGlobal)
        } else {
            status
        }
    })?;
    Ok(Address(address as u64))
}

/// Managed memory is the host's, which a discrete GPU reads only slowly.
fn may_use_managed(context: &Context) -> bool {
    (context.integrated || context.settings.allow_managed) && !context.settings.forbid_managed
}

pub(crate) fn allocate_pinned(context: &Context, bytes: usize) -> Result<NonNull<u8>> {
    let api = context.bound()?;
    // SAFETY: it writes the pointer.
    let memory =
        unsafe { api.output(|memory| (api.hipHostMalloc)(memory, bytes, hip::hipHostMallocDefault))? };
    NonNull::new(memory.cast()).context("HIP gave no pinned memory")
}

/// # Safety
/// `memory` came from [`allocate_pinned`], and the host does not use it again.
pub(crate) unsafe fn release_pinned(context: &Context, memory: NonNull<u8>) {
    if let Ok(api) = context.bound() {
        // SAFETY: the caller's promise.
        unsafe { (api.hipHostFree)(memory.as_ptr().cast()) };
    }
}

/// What HIP reports as free, and the host's memory too where an allocation may go there.
pub(crate) fn free_bytes(context: &Context) -> Result<u64> {
    let (api, mut free, mut total, mut bus) = (context.bound()?, 0, 0, [0u8; 32]);
    // SAFETY: it writes two sizes.
    api.check(unsafe { (api.hipMemGetInfo)(&mut free, &mut total) })?;
    let (free, root) = (free as u64, Path::new("/"));
    if !may_use_managed(context) {
        return Ok(free);
    }
    if !context.integrated {
        return Ok(free + celer_host_memory::available());
    }
    // SAFETY: the buffer is this long.
    api.check(unsafe {
        (api.hipDeviceGetPCIBusId)(bus.as_mut_ptr().cast(), bus.len() as _, context.ordinal)
    })?;
    Ok(vram_and_gtt(root, &library::text(&bus)).unwrap_or(free))
}

/// An integrated GPU has the VRAM that its firmware set aside, and GTT, a share of the host's memory. HIP
/// reports only one or the other, so this asks the kernel's driver.
fn vram_and_gtt(root: &Path, bus: &str) -> Option<u64> {
    let device = root.join("sys/bus/pci/devices").join(bus.to_lowercase());
    let read = |name: String| fs::read_to_string(device.join(name)).ok()?.trim().parse::<u64>().ok();
    let free = |pool| {
        Some(read(format!("mem_info_{pool}_total"))?.saturating_sub(read(format!("mem_info_{pool}_used"))?))
    };
    Some(free("vram")? + free("gtt")?.min(host_available(root)?))
}

fn host_available(root: &Path) -> Option<u64> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    Some(text.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integrated_gpu_has_its_vram_and_the_gtt_that_the_host_can_spare() {
        let root = tempfile::tempdir().unwrap();
        let device = root.path().join("sys/bus/pci/devices/0000:c5:00.0");
        [&device, &root.path().join("proc")].map(fs::create_dir_all).into_iter().for_each(Result::unwrap);
        for (name, gib) in [("vram_total", 4u64), ("vram_used", 1), ("gtt_total", 64), ("gtt_used", 2)] {
            fs::write(device.join(format!("mem_info_{name}")), format!("{}\n", gib << 30)).unwrap();
        }
        let with_host = |gib: u64, bus| {
            let text = format!("MemTotal: 1 kB\nMemAvailable:   {} kB\n", gib << 20);
            fs::write(root.path().join("proc/meminfo"), text).unwrap();
            vram_and_gtt(root.path(), bus).map(|bytes| bytes >> 30)
        };
        assert_eq!(with_host(100, "0000:C5:00.0"), Some(3 + 62));
        assert_eq!(with_host(10, "0000:c5:00.0"), Some(3 + 10));
        assert_eq!(with_host(10, "0000:03:00.0"), None);
    }
}
