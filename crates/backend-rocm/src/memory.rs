//! Which kind of memory to allocate, and how much there is.

use std::path::Path;
use std::ptr::{self, NonNull};

use anyhow::{Context as _, Result};
use celer_gpu_kernels::Address;

use crate::context::Context;
use crate::library::c_text;
use crate::{hip, integrated};

pub(crate) fn allocate(context: &Context, bytes: usize) -> Result<Address> {
    let api = context.bind()?;
    let mut address = ptr::null_mut();
    let mut status = if context.settings.finegrained.unwrap_or(context.integrated) {
        // SAFETY: it writes the address.
        unsafe { (api.hipExtMallocWithFlags)(&mut address, bytes, hip::hipDeviceMallocFinegrained) }
    } else {
        // SAFETY: it writes the address.
        unsafe { (api.hipMalloc)(&mut address, bytes) }
    };
    if status == hip::hipErrorOutOfMemory && may_use_managed(context) {
        // SAFETY: it writes the address.
        status = unsafe { (api.hipMallocManaged)(&mut address, bytes, hip::hipMemAttachGlobal) };
    }
    api.check(status)?;
    Ok(Address(address as u64))
}

/// Managed memory is the host's, which a discrete GPU reads only slowly.
fn may_use_managed(context: &Context) -> bool {
    (context.integrated || context.settings.allow_managed) && !context.settings.forbid_managed
}

pub(crate) fn allocate_pinned(context: &Context, bytes: usize) -> Result<NonNull<u8>> {
    let api = context.bind()?;
    // SAFETY: it writes the pointer.
    let memory =
        unsafe { api.output(|memory| (api.hipHostMalloc)(memory, bytes, hip::hipHostMallocDefault))? };
    NonNull::new(memory.cast()).context("HIP gave no pinned memory")
}

/// # Safety
/// `memory` came from [`allocate_pinned`], and the host does not use it again.
pub(crate) unsafe fn release_pinned(context: &Context, memory: NonNull<u8>) {
    if let Ok(api) = context.bind() {
        // SAFETY: the caller's promise.
        unsafe { (api.hipHostFree)(memory.as_ptr().cast()) };
    }
}

/// What HIP reports as free, and the host's memory too where an allocation may go there.
pub(crate) fn free_bytes(context: &Context) -> Result<u64> {
    let api = context.bind()?;
    let mut free = 0;
    let mut total = 0;
    // SAFETY: it writes two sizes.
    api.check(unsafe { (api.hipMemGetInfo)(&mut free, &mut total) })?;
    let reported = free as u64;
    if !may_use_managed(context) {
        Ok(reported)
    } else if context.integrated {
        Ok(integrated::free_bytes(Path::new("/"), &pci_bus_id(context)?).unwrap_or(reported))
    } else {
        Ok(reported + celer_host_memory::available())
    }
}

/// Such as `0000:c5:00.0`.
fn pci_bus_id(context: &Context) -> Result<String> {
    let api = context.bind()?;
    let mut id = [0u8; 32];
    // SAFETY: the buffer is this long.
    api.check(unsafe { (api.hipDeviceGetPCIBusId)(id.as_mut_ptr().cast(), id.len() as _, context.ordinal) })?;
    Ok(c_text(&id))
}
