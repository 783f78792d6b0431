//! A driver and a compiler, as a device.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use celer_core::{Abilities, Device, Plan, Program};

use crate::cache::KernelCache;
use crate::context::GpuContext;
use crate::program::GpuProgram;
use crate::provider::BuildLinker;
use crate::{Builder, Compiler, Driver, Linker};

/// Clones share the device and its compiled kernels.
#[derive(Clone)]
pub struct Gpu {
    context: GpuContext,
    build_linker: BuildLinker,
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
        let context = GpuContext { driver: Arc::new(driver), abilities, kernels };
        Self { context, build_linker: no_linker }
    }

    /// Gives each program a linker of the backend's own.
    pub fn with_linker(self, build_linker: BuildLinker) -> Self {
        Self { build_linker, ..self }
    }
}

/// Leaves a step's launches as they are.
fn no_linker(_: &mut Builder) -> Result<Linker> {
    Ok(Box::new(Ok))
}

impl Device for Gpu {
    fn describe(&self) -> String {
        self.context.driver.hardware().name.clone()
    }

    fn fingerprint(&self) -> String {
        let GpuContext { driver, kernels, .. } = &self.context;
        format!("{:?}; {}; {}", driver.hardware(), driver.fingerprint(), kernels.fingerprint())
    }

    fn abilities(&self) -> &Abilities {
        &self.context.abilities
    }

    fn free_memory(&self) -> Result<u64> {
        self.context.driver.free_memory()
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(GpuProgram::new(self.context.clone(), self.build_linker, plan)?))
    }
}
