//! The [`Driver`] that HIP's runtime provides: memory, modules and streams.

use std::ffi::CString;
use std::fs;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use celer_core::NoSuchGpu;
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{Address, Driver, Handle, Hardware, Stream};

use crate::context::Context;
use crate::discovery::{self, Candidate};
use crate::hip::Api;
use crate::memory;
use crate::stream::HipStream;
use crate::target::Target;

pub(crate) struct Rocm {
    pub(crate) target: Target,
    context: Arc<Context>,
    hardware: Hardware,
    modules: Mutex<Vec<Handle>>,
    /// Pinned memory that is freed only with the driver.
    retired: Mutex<Vec<Handle>>,
}

impl Rocm {
    /// Opens the best GPU. `by_name` says that the user asked for this backend.
    pub(crate) fn open(settings: &RocmSettings, by_name: bool) -> Result<Self> {
        // HIP may bring an LLVM whose unique symbols would crash Mesa's, so it is not loaded in vain.
        ensure!(
            by_name || discovery::has_device_file(),
            NoSuchGpu("this machine has no AMD GPU device (/dev/kfd)")
        );
        let api = Api::find(&settings.library_dirs)?;
        let Candidate { ordinal, integrated, target, hardware } = discovery::best_gpu(&api)?;
        Ok(Self {
            target,
            context: Arc::new(Context::new(api, ordinal, integrated, settings.clone())),
            hardware,
            modules: Mutex::default(),
            retired: Mutex::default(),
        })
    }
}

/// A panic cannot leave a list of handles half changed, so poisoning is ignored.
fn lock(handles: &Mutex<Vec<Handle>>) -> MutexGuard<'_, Vec<Handle>> {
    handles.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Driver for Rocm {
    fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    fn fingerprint(&self) -> String {
        // Only AMD's own package of the module has a version. HIP's is part of the compiler's.
        let module = fs::read_to_string("/sys/module/amdgpu/version").unwrap_or_default();
        format!("amdgpu {}; {:?}", module.trim(), self.context.settings)
    }

    fn free_memory(&self) -> Result<u64> {
        memory::free_bytes(&self.context)
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        memory::allocate(&self.context, bytes)
    }

    fn release(&self, address: Address) {
        if let Ok(api) = self.context.bind() {
            // SAFETY: HIP refuses an address that isn't its own, and waits for work that uses it.
            unsafe { (api.hipFree)(address.0 as _) };
        }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        let memory = memory::allocate_pinned(&self.context, bytes)?;
        // SAFETY: the allocation is this long.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(memory)
    }

    unsafe fn release_pinned(&self, memory: NonNull<u8>) {
        // A buffer may be outgrown in the middle of a step. Freeing it waits for the GPU, unseen by the watchdog.
        if self.context.has_watchdog() {
            lock(&self.retired).push(Handle(memory.as_ptr() as usize));
            return;
        }
        // SAFETY: the caller is done with it.
        unsafe { memory::release_pinned(&self.context, memory) }
    }

    fn load(&self, code: &[u8], entry: &str) -> Result<Handle> {
        let api = self.context.bind()?;
        let entry = CString::new(entry)?;
        // SAFETY: `code` is a whole code object, straight from the compiler or checked against its hash. HIP
        // has loaded it by the time that it finds a function, and each call writes a handle.
        unsafe {
            let module = api.output(|module| (api.hipModuleLoadData)(module, code.as_ptr().cast()))?;
            lock(&self.modules).push(Handle(module as usize));
            let function =
                api.output(|function| (api.hipModuleGetFunction)(function, module, entry.as_ptr()))?;
            Ok(Handle(function as usize))
        }
    }

    fn stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(HipStream::new(self.context.clone())?))
    }
}

impl Drop for Rocm {
    fn drop(&mut self) {
        let Ok(api) = self.context.bind() else { return };
        for module in lock(&self.modules).iter() {
            // SAFETY: every program holds the driver, so none is left to use the module.
            unsafe { (api.hipModuleUnload)(module.0 as _) };
        }
        for memory in lock(&self.retired).iter() {
            // SAFETY: its owner was done with it.
            unsafe { (api.hipHostFree)(memory.0 as _) };
        }
    }
}
