//! HIP's runtime: finding a GPU, its modules, and waiting for it.

use std::ffi::{CString, c_int};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context as _, Result, bail, ensure};
use celer_env_config::rocm::RocmSettings as Settings;
use celer_gpu_kernels::{Address, Driver, Handle, Hardware, Stream};

use crate::hip::{self, Api, Status};
use crate::stream::HipStream;
use crate::target::Target;
use crate::{library, memory};

const NO_GPU: &str = "HIP found no AMD GPU. If there is one, load the amdgpu driver and give this user access to \
     /dev/kfd and /dev/dri (the `render` group)";
const NO_DEVICE: &str = "this machine has no AMD GPU device (/dev/kfd)";

/// One device, as its driver and its streams share it.
pub(crate) struct Context {
    api: Api,
    pub(crate) ordinal: c_int,
    pub(crate) integrated: bool,
    pub(crate) settings: Settings,
    /// The watchdog has fired. Any call that waits for the GPU, as freeing does, would now never return.
    stuck: AtomicBool,
}

impl Context {
    /// The calls, with this device made the thread's current one.
    pub(crate) fn bound(&self) -> Result<&Api> {
        ensure!(!self.stuck.load(Ordering::Relaxed), "the GPU is stuck; restart the process");
        // SAFETY: it takes only an integer.
        self.api.check(unsafe { (self.api.hipSetDevice)(self.ordinal) })?;
        Ok(&self.api)
    }

    /// Waits with `block`, or by asking `query` again and again if there is a watchdog.
    pub(crate) fn wait(&self, block: impl Fn(&Api) -> Status, query: impl Fn(&Api) -> Status) -> Result<()> {
        let (api, seconds, start) = (self.bound()?, self.settings.watchdog_seconds as u64, Instant::now());
        if seconds == 0 {
            return api.check(block(api));
        }
        loop {
            // The clock is read first, so that a pause of this thread is never blamed on the GPU.
            let (waited, status) = (start.elapsed(), query(api));
            if status != hip::hipErrorNotReady {
                return api.check(status);
            }
            if waited.as_secs() >= seconds {
                self.stuck.store(true, Ordering::Relaxed);
                bail!(
                    "the GPU did not answer in {seconds} s (MLX_ROCM_GPU_WATCHDOG_SECS); restart the process"
                );
            }
            // So the delay is a small part of any wait.
            thread::sleep((waited / 64).min(Duration::from_millis(10)));
        }
    }
}

pub(crate) struct Rocm {
    pub(crate) target: Target,
    context: Arc<Context>,
    hardware: Hardware,
    modules: Mutex<Vec<Handle>>,
    /// Pinned memory that is freed only with the driver.
    retired: Mutex<Vec<Handle>>,
}

/// A GPU that HIP lists.
struct Found {
    ordinal: c_int,
    integrated: bool,
    target: Target,
    hardware: Hardware,
}

impl Found {
    fn describe(api: &Api, ordinal: c_int) -> Result<Self> {
        // SAFETY: it writes the properties, which are bytes.
        let properties = unsafe { api.output(|all| (api.hipGetDevicePropertiesR0600)(all, ordinal))? };
        let attribute = |which| {
            // SAFETY: it writes an integer.
            unsafe { api.output(|value| (api.hipDeviceGetAttribute)(value, which, ordinal)) }
                .map(|n| n as usize)
        };
        let processors = attribute(hip::hipDeviceAttributeMultiprocessorCount)?;
        let target = Target::new(&library::text(&properties.gcnArchName), processors);
        let name = format!("{} ({})", library::text(&properties.name), target.processor);
        let wave = attribute(hip::hipDeviceAttributeWarpSize)?;
        ensure!(
            wave == target.wave,
            "{name} has waves of {wave} lanes, which the kernels don't expect of it"
        );
        let shared_memory = attribute(hip::hipDeviceAttributeMaxSharedMemoryPerBlock)?;
        let integrated = attribute(hip::hipDeviceAttributeIntegrated)? != 0;
        Ok(Self { ordinal, integrated, target, hardware: Hardware { name, processors, shared_memory } })
    }
}

impl Rocm {
    /// Opens a discrete GPU if there is one, and of several the first with the most compute units.
    pub(crate) fn open(settings: &Settings, by_name: bool) -> Result<Self> {
        // HIP may bring an LLVM whose unique symbols would crash Mesa's, so it is not loaded in vain. WSL has `dxg`.
        ensure!(by_name || ["/dev/kfd", "/dev/dxg"].iter().any(|file| Path::new(file).exists()), NO_DEVICE);
        let api = Api::find(&settings.library_dirs)?;
        // SAFETY: it takes only an integer.
        let started = unsafe { (api.hipInit)(0) };
        ensure!(started != hip::hipErrorNoDevice, NO_GPU);
        api.check(started).context(NO_GPU)?;
        // SAFETY: it writes an integer.
        let count = unsafe { api.output(|count| (api.hipGetDeviceCount)(count)) }.context(NO_GPU)?;
        let rank = |gpu: &Found| (!gpu.integrated, gpu.target.compute_units, -gpu.ordinal);
        let all = (0..count).map(|ordinal| Found::describe(&api, ordinal));
        let Found { ordinal, integrated, target, hardware } =
            all.max_by_key(|gpu| gpu.as_ref().ok().map(rank)).context(NO_GPU)??;
        let context = Context { api, ordinal, integrated, settings: settings.clone(), stuck: false.into() };
        Ok(Self {
            target,
            context: Arc::new(context),
            hardware,
            modules: Mutex::default(),
            retired: Mutex::default(),
        })
    }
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
        if let Ok(api) = self.context.bound() {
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
        if self.context.settings.watchdog_seconds > 0 {
            return self
                .retired
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push(Handle(memory.as_ptr() as usize));
        }
        // SAFETY: the caller is done with it.
        unsafe { memory::release_pinned(&self.context, memory) }
    }

    fn load(&self, code: &[u8], entry: &str) -> Result<Handle> {
        let (api, entry) = (self.context.bound()?, CString::new(entry)?);
        // SAFETY: `code` is a whole code object, straight from the compiler or checked against its hash. HIP
        // has loaded it by the time that it finds a function, and each call writes a handle.
        unsafe {
            let module = api.output(|module| (api.hipModuleLoadData)(module, code.as_ptr().cast()))?;
            self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(Handle(module as usize));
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
        let Ok(api) = self.context.bound() else { return };
        for module in self.modules.get_mut().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: every program holds the driver, so none is left to use the module.
            unsafe { (api.hipModuleUnload)(module.0 as _) };
        }
        for memory in self.retired.get_mut().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: its owner was done with it.
            unsafe { (api.hipHostFree)(memory.0 as _) };
        }
    }
}
