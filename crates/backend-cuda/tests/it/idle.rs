//! A driver that notes which kernels are loaded and launched, and runs nothing.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use celer_gpu_kernels::{Address, Compiler, Driver, Handle, Hardware, Launch, SourceFile, Stream};

/// Counts the kernels that it is given, and compiles none.
#[derive(Default)]
pub(crate) struct Counting(pub(crate) Arc<AtomicUsize>);

impl Compiler for Counting {
    fn version(&self) -> String {
        "counting".into()
    }
    fn options(&self) -> Vec<String> {
        Vec::new()
    }
    fn headers(&self) -> &'static [SourceFile] {
        &[]
    }
    fn compile(&self, _: &str, _: &str, _: &[SourceFile], _: &[String]) -> Result<Vec<u8>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(b"\x7fELF".into())
    }
}

#[derive(Clone)]
pub(crate) struct Idle {
    hardware: Hardware,
    loaded: Arc<Mutex<BTreeSet<String>>>,
    /// Each launch's kernel, and its dynamic shared memory.
    launched: Arc<Mutex<Vec<(&'static str, usize)>>>,
}

/// An H100.
impl Default for Idle {
    fn default() -> Self {
        Self::with_shared_memory(228 << 10)
    }
}

impl Idle {
    pub(crate) fn with_shared_memory(shared_memory: usize) -> Self {
        let hardware = Hardware { name: "idle".into(), processors: 132, shared_memory };
        Self { hardware, loaded: Arc::default(), launched: Arc::default() }
    }

    pub(crate) fn loaded(&self) -> BTreeSet<String> {
        self.loaded.lock().unwrap().clone()
    }

    pub(crate) fn launched(&self) -> Vec<(&'static str, usize)> {
        self.launched.lock().unwrap().clone()
    }
}

impl Driver for Idle {
    fn hardware(&self) -> &Hardware {
        &self.hardware
    }
    fn fingerprint(&self) -> String {
        "idle".into()
    }
    fn free_memory(&self) -> Result<u64> {
        Ok(u64::MAX)
    }
    fn allocate(&self, _: usize) -> Result<Address> {
        Ok(Address(1 << 40))
    }
    fn release(&self, _: Address) {}
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        Ok(NonNull::from(vec![0u32; bytes.div_ceil(4)].leak()).cast())
    }
    unsafe fn release_pinned(&self, _: NonNull<u8>) {}
    fn load(&self, code: &[u8], entry: &str) -> Result<Handle> {
        let is_ptx =
            code.ends_with(b"\0") && String::from_utf8_lossy(code).contains(&format!(".entry {entry}("));
        assert!(code.starts_with(b"\x7fELF") || is_ptx, "{entry} is neither a cubin nor PTX");
        self.loaded.lock().unwrap().insert(entry.into());
        Ok(Handle(0))
    }
    fn stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.clone()))
    }
}

impl Stream for Idle {
    fn upload(&mut self, _: Address, _: &[u8]) -> Result<()> {
        Ok(())
    }
    unsafe fn start_upload(&mut self, _: Address, _: *const [u8]) -> Result<()> {
        Ok(())
    }
    unsafe fn start_download(&mut self, _: *mut [u8], _: Address) -> Result<()> {
        Ok(())
    }
    fn copy(&mut self, _: Address, _: Address, _: usize) -> Result<()> {
        Ok(())
    }
    fn zero(&mut self, _: Address, _: usize) -> Result<()> {
        Ok(())
    }
    fn launch(&mut self, _: Handle, launch: &Launch) -> Result<()> {
        self.launched.lock().unwrap().push((launch.kernel.entry, launch.shared as usize));
        Ok(())
    }
    fn record(&mut self, launches: &[(Handle, Launch)]) -> Result<Handle> {
        for (function, launch) in launches {
            self.launch(*function, launch)?;
        }
        Ok(Handle(0))
    }
    fn replay(&mut self, _: Handle) -> Result<()> {
        Ok(())
    }
    fn forget_graph(&mut self, _: Handle) {}
    fn new_event(&mut self, _: bool) -> Result<Handle> {
        Ok(Handle(0))
    }
    fn mark(&mut self, _: Handle) -> Result<()> {
        Ok(())
    }
    fn wait(&mut self, _: Handle) -> Result<()> {
        Ok(())
    }
    fn between(&mut self, _: Handle, _: Handle) -> Result<Duration> {
        Ok(Duration::ZERO)
    }
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
