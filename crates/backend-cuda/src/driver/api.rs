//! What every call to the driver needs: a current context, and a check of its status.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use celer_core::NoSuchGpu;
use cudarc::driver::{CudaContext, DriverError, sys};

/// Turns a driver status into an error that reads well.
pub(super) fn check(status: sys::CUresult) -> Result<()> {
    status.result().map_err(explain)
}

pub(super) fn explain(error: DriverError) -> anyhow::Error {
    let text = error.error_string().map_or("unknown error".into(), CStr::to_string_lossy);
    anyhow!("{text} ({:?})", error.0)
}

/// What a call writes through its pointer.
///
/// # Safety
/// `call` writes the value whenever it succeeds.
pub(crate) unsafe fn output<T>(call: impl FnOnce(*mut T) -> sys::CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: the call succeeded.
    Ok(unsafe { value.assume_init() })
}

/// The newest CUDA that the driver supports, such as 12010 for 12.1.
pub(crate) fn version() -> Result<i32> {
    // SAFETY: loading the driver runs only its own initialisers.
    let is_installed = unsafe { sys::is_culib_present() };
    ensure!(is_installed, NoSuchGpu("no NVIDIA driver is installed (libcuda was not found)"));
    // SAFETY: it writes the version.
    unsafe { output(|version| sys::cuDriverGetVersion(version)) }
}

/// The major part of such a version.
pub(crate) fn major_of(version: i32) -> i32 {
    version / 1000
}

/// A device's context. Calls act on the thread's current one, so each caller binds it first.
#[derive(Clone)]
pub(super) struct Context(pub(super) Arc<CudaContext>);

impl Context {
    pub(super) fn bind(&self) -> Result<()> {
        self.0.bind_to_thread().map_err(explain)
    }
}
