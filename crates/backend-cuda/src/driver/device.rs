//! One GPU: finding it, its memory and its modules.

use std::ffi::CString;
use std::fs;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context as _, Result, anyhow, ensure};
use celer_env_config::cuda::CudaSettings;
use celer_gpu_kernels::{Address, Driver, Handle, Hardware, Stream};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};

use super::api::{Context, check, explain, major_of, output, version};
use super::stream::CudaStream;
use crate::hardware::{OLDEST_ARCHITECTURE, is_hopper};

const OLDEST_DRIVER: i32 = 12_010;

pub(crate) struct CudaDriver {
    /// The compute capability, such as 90.
    pub(crate) architecture: u32,
    context: Context,
    hardware: Hardware,
    /// It has no memory but the host's, as in a DGX Spark or a Jetson.
    integrated: bool,
    max_shared_per_block: i32,
    /// Kernels use programmatic dependent launch, so each may start while the one before it still runs.
    overlap: bool,
    modules: Mutex<Vec<Handle>>,
}

impl CudaDriver {
    /// Opens the first GPU that is new enough. The driver lists the fastest first.
    pub(crate) fn open(settings: &CudaSettings) -> Result<Self> {
        let version = version()?;
        ensure!(
            version >= OLDEST_DRIVER,
            "the NVIDIA driver is for CUDA {}; update it to 12.1 or later",
            major_of(version)
        );
        let count =
            CudaContext::device_count().map_err(explain).context("the NVIDIA driver did not start")?;
        let mut refusal = anyhow!("the NVIDIA driver found no GPU");
        for ordinal in 0..count as usize {
            match Self::open_one(ordinal, settings) {
                Ok(driver) => return Ok(driver),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    fn open_one(ordinal: usize, settings: &CudaSettings) -> Result<Self> {
        let context = CudaContext::new(ordinal).map_err(explain)?;
        let attribute = |which| context.attribute(which).map_err(explain);
        let name = context.name().map_err(explain)?;
        let (major, minor) = context.compute_capability().map_err(explain)?;
        let architecture = (10 * major + minor) as u32;
        ensure!(architecture >= OLDEST_ARCHITECTURE, "{name} is sm_{architecture}; sm_80 or later is needed");

        let mut shared_per_block =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let mut shared_per_sm =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        if let Some(limit) = settings.shared_memory_limit {
            let excess = (shared_per_block - limit as i32).max(0);
            shared_per_block -= excess;
            shared_per_sm -= excess;
        }
        Ok(Self {
            architecture,
            hardware: Hardware {
                name: format!("{name} (sm_{architecture})"),
                processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                shared_memory: shared_per_sm as usize,
            },
            integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            max_shared_per_block: shared_per_block,
            overlap: is_hopper(architecture, settings.portable),
            context: Context(context),
            modules: Mutex::default(),
        })
    }

    /// Lets a kernel have all the shared memory that a block can.
    ///
    /// # Safety
    /// `function` belongs to a module that is loaded.
    unsafe fn allow_all_shared_memory(&self, function: sys::CUfunction) -> Result<()> {
        const STATIC_BYTES: FunctionAttribute = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
        const DYNAMIC_BYTES: FunctionAttribute =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        const CARVEOUT_PERCENT: FunctionAttribute =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the function is live, and the first call writes its result.
        unsafe {
            let static_bytes = output(|bytes| sys::cuFuncGetAttribute(bytes, STATIC_BYTES, function))?;
            check(sys::cuFuncSetAttribute(
                function,
                DYNAMIC_BYTES,
                self.max_shared_per_block - static_bytes,
            ))?;
            // Kernels can overlap on an SM only if they agree on how much of its cache is shared memory.
            if self.overlap {
                check(sys::cuFuncSetAttribute(function, CARVEOUT_PERCENT, 100))?;
            }
        }
        Ok(())
    }
}

impl Driver for CudaDriver {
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
        let host_available = if self.integrated { Some(celer_host_memory::available()) } else { None };
        Ok(usable_memory(free as u64, total as u64, host_available))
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
            self.allow_all_shared_memory(function)?;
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

impl Drop for CudaDriver {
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
        assert_eq!(usable_memory(2, 120, None), 2);
        assert_eq!(usable_memory(2, 120, Some(100)), 100);
        assert_eq!(usable_memory(2, 120, Some(1)), 1);
        assert_eq!(usable_memory(2, 120, Some(128)), 120);
    }
}
