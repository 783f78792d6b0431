//! NVIDIA's driver: finding a GPU, its memory and its modules.

use std::ffi::{CStr, CString};
use std::fs;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, Result, anyhow, ensure};
use celer_gpu_kernels::{Address, Driver, Handle, Hardware, Stream};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};
use cudarc::driver::{CudaContext, DriverError};

use crate::stream::CudaStream;

pub(crate) const OLDEST_ARCHITECTURE: u32 = 80;
const OLDEST_DRIVER: i32 = 12_010;

/// Turns a driver status into an error that reads well.
pub(crate) fn check(status: sys::CUresult) -> Result<()> {
    status.result().map_err(explain)
}

fn explain(error: DriverError) -> anyhow::Error {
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
    ensure!(unsafe { sys::is_culib_present() }, "no NVIDIA driver is installed (libcuda was not found)");
    // SAFETY: it writes the version.
    unsafe { output(|version| sys::cuDriverGetVersion(version)) }
}

/// A device's context. Calls act on the thread's current one, so each caller binds it first.
#[derive(Clone)]
pub(crate) struct Context(Arc<CudaContext>);

impl Context {
    pub(crate) fn bind(&self) -> Result<()> {
        self.0.bind_to_thread().map_err(explain)
    }
}

pub(crate) struct Cuda {
    /// The compute capability, such as 90.
    pub(crate) architecture: u32,
    context: Context,
    hardware: Hardware,
    /// It has no memory but the host's, as in a DGX Spark or a Jetson.
    integrated: bool,
    most_shared_per_block: i32,
    overlap: bool,
    modules: Mutex<Vec<Handle>>,
}

impl Cuda {
    /// Opens the first GPU that is new enough. The driver lists the fastest first.
    pub(crate) fn open(portable: bool) -> Result<Self> {
        let version = version()?;
        ensure!(
            version >= OLDEST_DRIVER,
            "the NVIDIA driver is for CUDA {}; update it to 12.1 or later",
            version / 1000
        );
        let count =
            CudaContext::device_count().map_err(explain).context("the NVIDIA driver did not start")?;
        let mut refusal = anyhow!("the NVIDIA driver found no GPU");
        for ordinal in 0..count as usize {
            match Self::open_one(ordinal, portable) {
                Ok(driver) => return Ok(driver),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    fn open_one(ordinal: usize, portable: bool) -> Result<Self> {
        let context = CudaContext::new(ordinal).map_err(explain)?;
        let attribute = |which| context.attribute(which).map_err(explain);
        let name = context.name().map_err(explain)?;
        let (major, minor) = context.compute_capability().map_err(explain)?;
        let architecture = (10 * major + minor) as u32;
        ensure!(architecture >= OLDEST_ARCHITECTURE, "{name} is sm_{architecture}; sm_80 or later is needed");
        Ok(Self {
            architecture,
            hardware: Hardware {
                name: format!("{name} (sm_{architecture})"),
                processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                shared_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?
                    as usize,
            },
            integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            most_shared_per_block: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            overlap: crate::is_hopper(architecture, portable),
            context: Context(context),
            modules: Mutex::default(),
        })
    }
}

impl Driver for Cuda {
    fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    fn fingerprint(&self) -> String {
        // Many releases of the driver support one version of CUDA.
        let release = fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        format!("CUDA {}; {}", version().unwrap_or_default(), release.trim())
    }

    fn free_memory(&self) -> Result<u64> {
        self.context.bind()?;
        let (free, total) = cudarc::driver::result::mem_get_info().map_err(explain)?;
        Ok(usable_memory(free as u64, total as u64, self.integrated.then(celer_host_memory::available)))
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.context.bind()?;
        // SAFETY: it writes the address.
        unsafe { output(|address| sys::cuMemAlloc_v2(address, bytes)) }.map(Address)
    }

    fn release(&self, address: Address) {
        if self.context.bind().is_ok() {
            // SAFETY: the driver refuses an address that isn't its own, and waits for work that uses it.
            unsafe { sys::cuMemFree_v2(address.0) };
        }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.context.bind()?;
        // SAFETY: it writes the pointer.
        let memory = unsafe { output(|memory| sys::cuMemHostAlloc(memory, bytes, 0))? };
        let memory = NonNull::new(memory.cast()).context("the driver gave no pinned memory")?;
        // SAFETY: the allocation is this long.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(memory)
    }

    unsafe fn release_pinned(&self, memory: NonNull<u8>) {
        if self.context.bind().is_ok() {
            // SAFETY: the caller is done with it.
            unsafe { sys::cuMemFreeHost(memory.as_ptr().cast()) };
        }
    }

    fn load(&self, code: &[u8], entry: &str) -> Result<Handle> {
        self.context.bind()?;
        let entry = CString::new(entry)?;
        // SAFETY: `code` is a whole cubin, or PTX with its closing NUL, straight from the compiler or checked
        // against its hash, and each call writes its result.
        unsafe {
            let module = output(|module| sys::cuModuleLoadData(module, code.as_ptr().cast()))?;
            self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(Handle(module as usize));
            let function = output(|function| sys::cuModuleGetFunction(function, module, entry.as_ptr()))?;
            let fixed = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let fixed = output(|bytes| sys::cuFuncGetAttribute(bytes, fixed, function))?;
            let dynamic = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            check(sys::cuFuncSetAttribute(function, dynamic, self.most_shared_per_block - fixed))?;
            // Kernels can overlap on an SM only if they agree on how much of its cache is shared memory.
            if self.overlap {
                let carveout = FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                check(sys::cuFuncSetAttribute(function, carveout, 100))?;
            }
            Ok(Handle(function as usize))
        }
    }

    fn stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::new(self.context.clone(), self.overlap)?))
    }
}

/// Where the GPU shares the host's memory, the driver counts the page cache as used, and so the model's own files
/// too. The kernel gives those pages up on demand, so the host's figure is the true one.
fn usable_memory(free: u64, total: u64, shared_with_host: Option<u64>) -> u64 {
    shared_with_host.map_or(free, |available| available.min(total))
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            for module in self.modules.get_mut().unwrap_or_else(PoisonError::into_inner) {
                // SAFETY: every program holds the driver, so none is left to use the module.
                unsafe { sys::cuModuleUnload(module.0 as sys::CUmodule) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_unified_memory_the_page_cache_counts_as_free() {
        let usable = |host| usable_memory(2, 120, host);
        assert_eq!([None, Some(100), Some(1), Some(128)].map(usable), [2, 100, 1, 120]);
    }
}
