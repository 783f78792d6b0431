//! A driver that notes which kernels are loaded, and runs nothing.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::Result;
use celer_gpu_kernels::{Address, Driver, Handle, Hardware, Launch, Stream};

static H100: LazyLock<Hardware> =
    LazyLock::new(|| Hardware { name: "idle".into(), processors: 132, shared_memory: 228 << 10 });

#[derive(Clone, Default)]
pub(crate) struct Idle(Arc<Mutex<BTreeSet<String>>>);

impl Idle {
    pub(crate) fn loaded(&self) -> BTreeSet<String> {
        self.0.lock().unwrap().clone()
    }
}

impl Driver for Idle {
    fn hardware(&self) -> &Hardware {
        &H100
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
        self.0.lock().unwrap().insert(entry.into());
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
    fn launch(&mut self, _: Handle, _: &Launch) -> Result<()> {
        Ok(())
    }
    fn record(&mut self, _: &[(Handle, Launch)]) -> Result<Handle> {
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
