//! A driver and a compiler, as a device.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use celer_core::{Abilities, Device, Plan, Program};

use crate::cache::KernelCache;
use crate::program::GpuProgram;
use crate::{Builder, Compiler, Driver, Handle, Launch, Linker};

/// Clones share the device and its compiled kernels.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) abilities: Abilities,
    pub(crate) linker: fn(&mut Builder) -> Result<Linker>,
    kernels: Arc<KernelCache>,
}

impl Gpu {
    /// Compiled kernels are kept in `cache_folder`, if there is one.
    pub fn new(
        driver: impl Driver + 'static,
        compiler: impl Compiler + 'static,
        abilities: Abilities,
        cache_folder: Option<PathBuf>,
    ) -> Self {
        let kernels = Arc::new(KernelCache::new(Box::new(compiler), cache_folder));
        Self { driver: Arc::new(driver), abilities, linker: |_| Ok(Box::new(Ok)), kernels }
    }

    /// Gives each program a linker of the backend's own.
    pub fn with_linker(self, linker: fn(&mut Builder) -> Result<Linker>) -> Self {
        Self { linker, ..self }
    }

    /// Pairs each launch with its function, compiling what is new.
    pub(crate) fn resolve(&self, launches: Vec<Launch>) -> Result<Vec<(Handle, Launch)>> {
        let kernels: Vec<_> = launches.iter().map(|launch| &launch.kernel).collect();
        let functions = self.kernels.functions(&*self.driver, &kernels)?;
        Ok(functions.into_iter().zip(launches).collect())
    }
}

impl Device for Gpu {
    fn describe(&self) -> String {
        self.driver.hardware().name.clone()
    }

    fn fingerprint(&self) -> String {
        format!("{:?}; {}; {}", self.driver.hardware(), self.driver.fingerprint(), self.kernels.fingerprint())
    }

    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn free_memory(&self) -> Result<u64> {
        self.driver.free_memory()
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(GpuProgram::new(self.clone(), plan)?))
    }
}
